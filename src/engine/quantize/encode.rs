//! Streaming tensors into a file, a slab of rows at a time, on several threads.

use std::io::Write;

use hearth_base::gguf::{TensorSpec, Writer};
use hearth_base::quant::{DType, dequantize_row, quantize_row_weighted};
use hearth_base::sys::parts::Chunks;
use hearth_base::sys::pool::Pool;
use hearth_base::sys::try_resize;
use hearth_base::{Error, Result};

/// Weights encoded between two writes. This, not the model, bounds the memory used.
const SLAB_WEIGHTS: usize = 4 << 20;
/// Rows in one thread's task: enough that reading a transposed matrix uses whole cache lines.
const BAND_ROWS: usize = 32;

/// Fills a buffer of whole rows, starting at the given row.
pub type RowReader<'a> = Box<dyn Fn(usize, &mut [f32]) + Sync + 'a>;

/// Where a tensor's weights come from.
pub enum Data<'a> {
    /// Rows of the type that the spec names.
    Stored(&'a [u8]),
    /// Rows made on demand. The spec's type is what the tensor gets if the recipe leaves it alone.
    Computed(RowReader<'a>),
}

/// A tensor to write.
pub struct Source<'a> {
    pub spec: TensorSpec,
    pub data: Data<'a>,
}

/// One thread's decoded rows, and the first thing that went wrong for it.
#[derive(Clone, Default)]
struct Worker {
    rows: Vec<f32>,
    failure: Option<Error>,
}

pub(super) struct Encoder {
    pool: Pool,
    workers: Vec<Worker>,
    slab: Vec<u8>,
}

impl Encoder {
    pub fn new(threads: usize) -> Self {
        Self { pool: Pool::default(), workers: vec![Worker::default(); threads], slab: Vec::new() }
    }

    /// Writes `source` as `dtype`, and tells `advance` of every run of weights done.
    /// `importance` has one value per column for each matrix of a stack.
    pub fn write(
        &mut self,
        source: &Source,
        dtype: DType,
        importance: Option<&[f32]>,
        writer: &mut Writer<impl Write>,
        advance: &mut dyn FnMut(usize),
    ) -> Result<()> {
        let Source { spec, data } = source;
        if let (Data::Stored(bytes), true) = (data, dtype == spec.dtype) {
            advance(spec.elements());
            return writer.write(bytes);
        }
        if spec.elements() == 0 {
            return Ok(());
        }
        let [cols, matrix_rows] = [0, 1].map(|axis| spec.shape.get(axis).copied().unwrap_or(1));
        let (rows, row_bytes) = (spec.elements() / cols, dtype.row_bytes(cols));
        let slab_rows = (SLAB_WEIGHTS / cols).max(BAND_ROWS * self.workers.len());

        let encode_band = |first: usize, out: &mut [u8], decoded: &mut Vec<f32>| -> Result<()> {
            try_resize(decoded, out.len() / row_bytes * cols, 0.0)?;
            match data {
                Data::Computed(read) => read(first, decoded),
                Data::Stored(bytes) => {
                    let band = &bytes[first * spec.dtype.row_bytes(cols)..][..spec.dtype.row_bytes(decoded.len())];
                    dequantize_row(spec.dtype, band, decoded);
                }
            }
            for (row, (values, out)) in (first..).zip(decoded.chunks(cols).zip(out.chunks_mut(row_bytes))) {
                let columns = importance.map(|importance| &importance[row / matrix_rows * cols..][..cols]);
                quantize_row_weighted(dtype, values, columns, out)?;
            }
            Ok(())
        };
        for start in (0..rows).step_by(slab_rows) {
            let count = slab_rows.min(rows - start);
            try_resize(&mut self.slab, count * row_bytes, 0)?;
            self.pool.enter(self.workers.len(), |team| {
                team.each_with(
                    Chunks::new(&mut self.slab, BAND_ROWS * row_bytes),
                    &mut self.workers,
                    |band, out, worker| {
                        if worker.failure.is_none() {
                            worker.failure = encode_band(start + band * BAND_ROWS, out, &mut worker.rows).err();
                        }
                    },
                );
            });
            if let Some(failure) = self.workers.iter_mut().find_map(|worker| worker.failure.take()) {
                return Err(failure);
            }
            writer.write(&self.slab)?;
            advance(count * cols);
        }
        Ok(())
    }
}
