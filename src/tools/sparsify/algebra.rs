//! The little dense linear algebra that calibration needs, on top of the engine's kernels.

use hearth_base::quant::{DType, Matrix, dequantize_row};
use hearth_base::sys::parts::Chunks;
use hearth_base::sys::pool::Team;
use hearth_cpu::{Product, Workspace, add_scaled, dot, matmul, scale};

/// A row-major matrix of `f32`.
#[derive(Clone)]
pub struct Dense {
    pub cols: usize,
    pub values: Vec<f32>,
}

impl Dense {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { cols, values: vec![0.0; rows * cols] }
    }

    pub fn decoded(team: &Team<'_>, matrix: Matrix<'_>) -> Self {
        let mut dense = Self::zeros(matrix.rows, matrix.cols);
        team.each(Chunks::new(&mut dense.values, matrix.cols), |row, out, _| {
            dequantize_row(matrix.dtype, matrix.row(row), out);
        });
        dense
    }

    pub fn len(&self) -> usize {
        self.values.len() / self.cols
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn rows(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.cols)
    }

    pub fn matrix(&self) -> Matrix<'_> {
        Matrix { dtype: DType::F32, rows: self.len(), cols: self.cols, data: bytemuck::cast_slice(&self.values) }
    }

    pub fn transposed(&self, team: &Team<'_>) -> Self {
        let (rows, mut result) = (self.len(), Self::zeros(self.cols, self.len()));
        team.each(Chunks::new(&mut result.values, 16 * rows), |task, out, _| {
            for (index, row) in self.rows().enumerate() {
                out.chunks_exact_mut(rows).zip(&row[16 * task..]).for_each(|(out, &value)| out[index] = value);
            }
        });
        result
    }

    /// Makes the rows orthonormal, each against those before it. A row that depends on those becomes zero.
    pub fn orthonormalize(&mut self, team: &Team<'_>) {
        const BLOCK: usize = 16;
        let (cols, lengths) = (self.cols, Vec::from_iter(self.rows().map(|row| dot(row, row).sqrt())));
        let remove = |row: &mut [f32], others: &[f32]| {
            others.chunks_exact(cols).for_each(|other| add_scaled(row, other, -dot(row, other)));
        };
        for first in (0..self.len()).step_by(BLOCK) {
            let end = self.len().min(first + BLOCK);
            let (block, later) = self.values[first * cols..].split_at_mut((end - first) * cols);
            for index in 0..end - first {
                let (before, rest) = block.split_at_mut(index * cols);
                let row = &mut rest[..cols];
                remove(row, before);
                let length = dot(row, row).sqrt();
                scale(row, if length > 1e-5 * lengths[first + index] { length.recip() } else { 0.0 });
            }
            team.each(Chunks::new(later, cols), |_, row, _| remove(row, block));
        }
    }

    /// Replaces the lower triangle of a positive definite matrix by its Cholesky factor.
    pub fn factorize(&mut self, team: &Team<'_>) {
        const BLOCK: usize = 32;
        let size = self.cols;
        for first in (0..size).step_by(BLOCK) {
            let (block, later) = self.values[first * size..].split_at_mut(BLOCK.min(size - first) * size);
            let solve = |row: &mut [f32], known: &[f32]| {
                for (pivot, col) in known.chunks_exact(size).zip(first..) {
                    row[col] = (row[col] - dot(&row[..col], &pivot[..col])) / pivot[col];
                }
            };
            for (index, col) in (first..size).take(BLOCK).enumerate() {
                let (known, row) = block.split_at_mut(index * size);
                solve(row, known);
                let least = (1e-6 * row[col]).max(f32::MIN_POSITIVE);
                row[col] = (row[col] - dot(&row[..col], &row[..col])).max(least).sqrt();
            }
            team.each(Chunks::new(later, size), |_, row, _| solve(row, block));
        }
    }
}

/// The product of each row of `x` with each row of `weights`.
pub fn multiply(team: &Team<'_>, workspace: &mut Workspace, x: &[f32], weights: Matrix<'_>) -> Dense {
    let mut result = Dense::zeros(x.len() / weights.cols, weights.rows);
    matmul(team, workspace, x, &mut [Product { weights, out: &mut result.values }]);
    result
}

/// The covariance of the samples' columns. Few samples overstate correlations, so those are shrunk.
pub fn covariance(team: &Team<'_>, workspace: &mut Workspace, samples: &Dense) -> Dense {
    let (count, size, mut centred) = (samples.len(), samples.cols, samples.transposed(team));
    for values in centred.values.chunks_exact_mut(count) {
        let mean = values.iter().sum::<f32>() / count as f32;
        values.iter_mut().for_each(|value| *value = (*value - mean) / (count as f32).sqrt());
    }
    let mut covariance = multiply(team, workspace, &centred.values, centred.matrix());
    let shrinkage = 0.01 + 0.5 * (size as f32 / (size + count) as f32).powi(2);
    let floor = 0.01 * covariance.values.iter().step_by(size + 1).sum::<f32>() / size as f32 + 1e-20;
    scale(&mut covariance.values, 1.0 - shrinkage);
    covariance.values.iter_mut().step_by(size + 1).for_each(|value| *value = *value / (1.0 - shrinkage) + floor);
    covariance
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn random(seed: u64, rows: usize, cols: usize) -> Dense {
        let mut rng = fastrand::Rng::with_seed(seed);
        Dense { cols, values: (0..rows * cols).map(|_| rng.f32() + rng.f32() + rng.f32() - 1.5).collect() }
    }

    #[test]
    fn a_factor_times_its_transpose_is_the_matrix() {
        let team = Team::solo();
        let matrix = covariance(&team, &mut Workspace::default(), &random(1, 50, 77));
        let mut factor = matrix.clone();
        factor.factorize(&team);
        for (row, col) in (0..77).flat_map(|row| (0..=row).map(move |col| (row, col))) {
            assert!((dot(&factor.row(row)[..=col], &factor.row(col)[..=col]) - matrix.row(row)[col]).abs() < 1e-5);
        }
    }

    #[test]
    fn rows_become_orthonormal_or_zero() {
        let mut matrix = random(2, 37, 60);
        matrix.values.copy_within(..60, 20 * 60);
        matrix.orthonormalize(&Team::solo());
        for (row, col) in (0..37).flat_map(|row| (0..=row).map(move |col| (row, col))) {
            assert!((dot(matrix.row(row), matrix.row(col)) - f32::from(row == col && row != 20)).abs() < 1e-4);
        }
    }
}
