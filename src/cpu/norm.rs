//! RMS and layer normalisation.

use crate::simd::float::math::{fold, map, zip_map};
use crate::simd::float::{Simd, Vector, vectorized};

/// How a row is normalised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Divides by the root mean square.
    Rms,
    /// Subtracts the mean, then divides by the standard deviation.
    Layer,
}

/// Normalises each row of `width` values in place, then applies `weight` and `bias`.
pub fn norm(kind: NormKind, x: &mut [f32], width: usize, weight: Option<&[f32]>, bias: Option<&[f32]>, eps: f32) {
    assert!(width > 0 && x.len().is_multiple_of(width));
    vectorized!(|simd| for row in x.chunks_exact_mut(width) {
        if kind == NormKind::Layer {
            let mean = fold(
                simd,
                row,
                0.0,
                0.0,
                #[inline(always)]
                |sum, x| sum + x,
            )
            .sum()
                / width as f32;
            map(
                simd,
                row,
                #[inline(always)]
                |x| x - simd.splat(mean),
            );
        }
        let energy = fold(
            simd,
            row,
            0.0,
            0.0,
            #[inline(always)]
            |sum, x| x.mul_add(x, sum),
        )
        .sum();
        let gain = simd.splat(1.0 / (energy / width as f32 + eps).sqrt());
        match weight {
            Some(weight) => zip_map(
                simd,
                row,
                weight,
                #[inline(always)]
                |x, weight| x * gain * weight,
            ),
            None => map(
                simd,
                row,
                #[inline(always)]
                |x| x * gain,
            ),
        }
        if let Some(bias) = bias {
            zip_map(
                simd,
                row,
                bias,
                #[inline(always)]
                |x, bias| x + bias,
            );
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::float::on_every_unit;
    use crate::simd::float::testing::{Noise, assert_close};

    #[test]
    fn every_variant_matches_f64() {
        on_every_unit(|| {
            let mut noise = Noise::new(1);
            for _ in 0..60 {
                let kind = noise.pick(&[NormKind::Rms, NormKind::Layer]);
                let width = noise.pick(&[1, 7, 16, 80, 577]);
                let x: Vec<f32> = noise.values(3 * width, 5.0).iter().map(|x| x + 9.0).collect();
                let weight = noise.pick(&[false, true]).then(|| noise.values(width, 2.0));
                let bias = noise.pick(&[false, true]).then(|| noise.values(width, 2.0));
                let mut exact = Vec::new();
                for row in x.chunks(width) {
                    let row = || row.iter().map(|&x| f64::from(x));
                    let mean = row().sum::<f64>() / width as f64;
                    let centre = if kind == NormKind::Layer { mean } else { 0.0 };
                    let power = row().map(|x| (x - centre).powi(2)).sum::<f64>() / width as f64;
                    exact.extend(row().enumerate().map(|(i, x)| {
                        let weight = weight.as_ref().map_or(1.0, |w| f64::from(w[i]));
                        let bias = bias.as_ref().map_or(0.0, |b| f64::from(b[i]));
                        (x - centre) / (power + 0.01).sqrt() * weight + bias
                    }));
                }
                let mut ours = x;
                norm(kind, &mut ours, width, weight.as_deref(), bias.as_deref(), 0.01);
                assert_close(&ours, exact, 1e-5);
            }
        });
    }
}
