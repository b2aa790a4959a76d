//! A checkpoint's tensors, mapped from safetensors or PyTorch files and read by row.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use hearth_base::quant::{DType, dequantize_row};
use hearth_base::sys::Mapping;
use hearth_base::{During, Result, bail, ensure, err, torch};
use safetensors::{Dtype, SafeTensors};

use super::WEIGHT_FORMATS;
use super::config::read_json;
use crate::paths::is_relative_path;

/// A row-major tensor.
#[derive(Clone)]
pub(super) struct Tensor {
    /// A mapped file, or a packed copy of a strided tensor.
    bytes: Arc<dyn Deref<Target = [u8]> + Send + Sync>,
    start: usize,
    /// A floating-point type, or else the name of what it is. Unused tensors may be anything.
    dtype: Result<DType, String>,
    /// Outermost first, as PyTorch gives it.
    pub shape: Vec<usize>,
}

/// Reads runs of a tensor's elements as `f32`.
pub(super) struct Reader {
    tensor: Tensor,
    dtype: DType,
}

impl Tensor {
    pub fn equals(&self, other: &Self) -> bool {
        (&self.dtype, &self.shape) == (&other.dtype, &other.shape) && self.data() == other.data()
    }

    fn data(&self) -> Option<&[u8]> {
        let width = self.dtype.as_ref().ok()?.block_bytes();
        self.bytes[self.start..].get(..self.shape.iter().try_fold(width, |bytes, &len| bytes.checked_mul(len))?)
    }

    pub fn reader(self) -> Result<Reader> {
        let dtype = self.dtype.clone().map_err(|kind| err!("it is {kind}; only F32, F16 and BF16 convert"))?;
        Ok(Reader { tensor: self, dtype })
    }
}

impl Reader {
    pub fn read(&self, first: usize, out: &mut [f32]) {
        let size = self.dtype.block_bytes();
        dequantize_row(self.dtype, &self.tensor.bytes[self.tensor.start + first * size..][..out.len() * size], out);
    }
}

pub(super) type Tensors = BTreeMap<String, Tensor>;

/// The tensors of the model in `folder`, from all of its shards.
pub(super) fn open(folder: &Path) -> Result<Tensors> {
    for (stem, extension) in WEIGHT_FORMATS {
        let whole = folder.join(format!("{stem}.{extension}"));
        if whole.is_file() {
            return open_file(&whole);
        }
        let index_name = format!("{stem}.{extension}.index.json");
        let index = read_json(&folder.join(&index_name))?;
        if index.is_null() {
            continue;
        }
        let places = index["weight_map"].as_object().ok_or_else(|| err!("{index_name} has no weight_map"))?;
        let mut tensors = Tensors::new();
        for shard in places.values().filter_map(|shard| shard.as_str()).collect::<BTreeSet<_>>() {
            ensure!(is_relative_path(shard), "{index_name} names {shard}, which is outside the model's folder");
            tensors.append(&mut open_file(&folder.join(shard))?);
        }
        return Ok(tensors);
    }
    bail!("there are no weights (model.safetensors, pytorch_model.bin, or the index of their shards)")
}

/// The tensors of one safetensors or PyTorch file.
pub(super) fn open_file(path: &Path) -> Result<Tensors> {
    let file = Arc::new(Mapping::open(path)?);
    let pointer = file.starts_with(b"version https://git-lfs");
    ensure!(!pointer, "{} is a Git LFS pointer, not the weights; run `git lfs pull`", path.display());
    let safetensors = path.extension().is_some_and(|extension| extension == "safetensors");
    if safetensors { read_safetensors(&file) } else { read_torch(&file) }.during(|| path.display())
}

fn read_torch(file: &Arc<Mapping>) -> Result<Tensors> {
    // Strides can repeat an element, so a small file could otherwise ask for any amount of memory.
    let (mut tensors, mut room) = (Tensors::new(), file.len() + (16 << 20));
    for tensor in torch::read(file)? {
        let (bytes, start): (Arc<dyn Deref<Target = [u8]> + Send + Sync>, _) = match tensor.bytes()? {
            Cow::Borrowed(data) if !data.is_empty() => (file.clone(), data.as_ptr().addr() - file.as_ptr().addr()),
            packed => {
                room =
                    room.checked_sub(packed.len()).ok_or_else(|| err!("its tensors are far larger than the file"))?;
                (Arc::new(packed.into_owned()), 0)
            }
        };
        let is_float = matches!(tensor.dtype, DType::F32 | DType::F16 | DType::BF16);
        let dtype = if is_float { Ok(tensor.dtype) } else { Err(tensor.dtype.to_string()) };
        tensors.insert(tensor.name, Tensor { bytes, start, dtype, shape: tensor.shape });
    }
    Ok(tensors)
}

fn read_safetensors(file: &Arc<Mapping>) -> Result<Tensors> {
    let (header_len, header) = SafeTensors::read_metadata(file).during(|| "not a whole safetensors file")?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => Err(other.to_string()),
        };
        let start = size_of::<u64>() + header_len + info.data_offsets.0;
        (name, Tensor { bytes: file.clone(), start, dtype, shape: info.shape.clone() })
    });
    Ok(tensors.collect())
}
