//! Handles on a model's numbers.

use hearth_base::quant::{DType, Matrix};
use hearth_base::sys::Mapping;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Names one [`Weight`] or [`Vector`] in the process, for adapters and for copies on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WeightId(u64);

impl WeightId {
    fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Consecutive rows of a tensor, left where and as the file has them.
#[derive(Clone)]
pub struct Weight {
    pub id: WeightId,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// The tensor's name in the file.
    pub tensor: Arc<str>,
    /// Where the rows start in the tensor, which may hold several matrices.
    pub first_row: usize,
    pub(super) file: Arc<Mapping>,
    pub(super) offset: usize,
}

impl Weight {
    pub(crate) fn new(tensor: &super::Tensor) -> Self {
        let (&cols, outer) = tensor.spec.shape.split_first().unwrap_or((&1, &[]));
        Self {
            id: WeightId::fresh(),
            dtype: tensor.spec.dtype,
            rows: outer.iter().fold(1, |rows, &len| rows.saturating_mul(len)),
            cols,
            tensor: tensor.spec.name.as_str().into(),
            first_row: 0,
            file: Arc::clone(&tensor.file),
            offset: tensor.range.start,
        }
    }

    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self {
            id: WeightId::fresh(),
            rows: rows.len(),
            first_row: self.first_row + rows.start,
            offset: self.offset + rows.start * self.row_bytes(),
            ..self.clone()
        }
    }

    /// Some of the bytes, as rows of this length and number.
    pub(super) fn bytes_from(&self, start: usize, [cols, rows]: [usize; 2]) -> Self {
        Self { id: WeightId::fresh(), dtype: DType::I8, rows, cols, offset: self.offset + start, ..self.clone() }
    }

    /// The same weights, read from a copy of their bytes.
    pub(super) fn relocated(&self, copy: &Arc<Mapping>, offset: usize) -> Self {
        Self { file: Arc::clone(copy), offset, ..self.clone() }
    }

    pub fn row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.cols)
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Panics for a model that was loaded to [`Depth::Header`](super::Depth::Header) from a file without its data.
    #[inline]
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix { dtype: self.dtype, rows: self.rows, cols: self.cols, data: &self.file[self.offset..][..self.bytes()] }
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        hearth_base::quant::dequantize_row(self.dtype, self.matrix().row(row), out);
    }
}

/// A small tensor, such as a bias, decoded when the model is loaded.
#[derive(Clone)]
pub struct Vector {
    pub id: WeightId,
    values: Arc<Vec<f32>>,
    range: Range<usize>,
}

impl Vector {
    /// Some of the values, which are not copied.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len());
        let range = self.range.start + range.start..self.range.start + range.end;
        Self { id: WeightId::fresh(), values: Arc::clone(&self.values), range }
    }
}

impl From<Vec<f32>> for Vector {
    fn from(values: Vec<f32>) -> Self {
        Self { id: WeightId::fresh(), range: 0..values.len(), values: Arc::new(values) }
    }
}

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.range.clone()]
    }
}
