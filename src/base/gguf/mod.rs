//! The GGUF container, and PowerInfer's variant of it. Files are untrusted input.

mod metadata;
mod read;
mod value;
mod write;

pub use metadata::Metadata;
pub use read::MAX_NAME_BYTES;
pub use value::{Array, Value, ValueType};
pub use write::Writer;

use crate::quant::DType;
use crate::{Result, err};
use std::ops::Range;

/// The first four bytes of a file. The layout after them is the same for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Magic {
    Gguf,
    /// A model whose FFNs have predictors and a neuron-major `down` matrix.
    PowerInfer,
    /// A model that `hearth sparsify` wrote, whose tensors other programs would misread.
    Hearth,
}

impl Magic {
    const ALL: [Self; 3] = [Self::Gguf, Self::PowerInfer, Self::Hearth];

    pub fn bytes(self) -> &'static [u8; 4] {
        match self {
            Self::Gguf => b"GGUF",
            Self::PowerInfer => b"PWRI",
            Self::Hearth => b"HRTH",
        }
    }
}

/// A tensor's name, type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    pub dtype: DType,
    /// Row length first.
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// Saturates for a shape that [`bytes`](Self::bytes) refuses.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product, &len| product.saturating_mul(len))
    }

    /// The size of the data, if the shape is one that the type can store.
    pub fn bytes(&self) -> Result<usize> {
        let Self { name, dtype, shape } = self;
        let (&cols, outer) = shape.split_first().unwrap_or((&1, &[]));
        let block = dtype.block_len();
        crate::ensure!(cols % block == 0, "tensor {name}: {dtype} rows must be a multiple of {block} long, not {cols}");
        let sizes = outer.iter().copied().chain([dtype.block_bytes()]);
        let bytes = sizes.into_iter().try_fold(cols / block, usize::checked_mul);
        bytes.filter(|_| self.elements() < 1 << 62).ok_or_else(|| err!("tensor {name}: shape {shape:?} is too large"))
    }
}

/// A tensor, and where its data lies in the parsed bytes.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub spec: TensorSpec,
    pub data: Range<usize>,
}

/// A parsed header.
#[derive(Clone, Debug)]
pub struct Gguf {
    pub magic: Magic,
    pub version: u32,
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

impl Gguf {
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.iter().find(|tensor| tensor.spec.name == name)
    }
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    let alignment = metadata.int::<u32>("general.alignment")?.unwrap_or(32);
    crate::ensure!(alignment.is_power_of_two(), "general.alignment is {alignment}, not a power of two");
    Ok(alignment as usize)
}

#[cfg(test)]
mod tests;
