//! A view of weights as the file stores them.

use super::DType;
use std::ops::Range;

/// `rows` rows of `cols` weights each, one row after another. `data` has no particular alignment.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    pub data: &'a [u8],
}

impl<'a> Matrix<'a> {
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.cols)
    }

    #[inline]
    pub fn row(&self, row: usize) -> &'a [u8] {
        &self.data[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// A run of whole rows, such as one expert of a stack.
    #[inline]
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        let data = &self.data[rows.start * self.row_bytes()..rows.end * self.row_bytes()];
        Self { rows: rows.len(), data, ..*self }
    }
}
