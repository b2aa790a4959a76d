//! The parser. Nothing is allocated for a size until the file has been seen to hold that much.

use super::{Array, Gguf, Magic, Metadata, TensorInfo, TensorSpec, Value, ValueType, alignment};
use crate::quant::DType;
use crate::sys::try_copied;
use crate::{During, Result, bail, ensure, err};
use std::collections::HashSet;

/// The most keys, and the most tensors, in a file. Real models have a few hundred and a few thousand.
const MAX_ENTRIES: u64 = 1 << 20;
pub const MAX_NAME_BYTES: usize = 65_535;
/// Names are copied freely, so all of a file's together are bounded too.
const MAX_ALL_NAME_BYTES: usize = 32 << 20;
const MAX_DIMENSIONS: u32 = 4;

impl Gguf {
    /// Parses a whole file. Every tensor's data is checked to lie within `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let gguf = Self::parse_header(bytes)?;
        gguf.check_data(bytes.len())?;
        Ok(gguf)
    }

    /// Parses the header alone; the tensors' data may be missing.
    pub fn parse_header(bytes: &[u8]) -> Result<Self> {
        let mut input = Input { bytes, at: 0, name_bytes: 0 };
        let start: [u8; 4] = input.fixed()?;
        let Some(magic) = Magic::ALL.into_iter().find(|magic| *magic.bytes() == start) else {
            bail!("not a GGUF file: it starts with \"{}\"", start.escape_ascii());
        };
        let version = input.u32()?;
        ensure!(!matches!(version.swap_bytes(), 2 | 3), "big-endian GGUF files are not supported");
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported, only 2 and 3");
        let (tensor_count, key_count) = (input.u64()?, input.u64()?);
        ensure!(tensor_count <= MAX_ENTRIES, "the file claims {tensor_count} tensors; the limit is {MAX_ENTRIES}");
        ensure!(key_count <= MAX_ENTRIES, "the file claims {key_count} keys; the limit is {MAX_ENTRIES}");

        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = input.name()?;
            let value = input.value().during(|| format!("key {key}"))?;
            ensure!(metadata.set(key, value).is_none(), "key {key} appears twice");
        }

        let (mut tensors, mut names) = (Vec::new(), HashSet::new());
        for _ in 0..tensor_count {
            let name = input.name()?;
            ensure!(names.insert(name), "tensor {name} appears twice");
            tensors.push(input.tensor(name).during(|| format!("tensor {name}"))?);
        }

        let alignment = alignment(&metadata)?;
        let base = input.at.next_multiple_of(alignment);
        let locate = |(spec, offset): (TensorSpec, usize)| {
            ensure!(offset % alignment == 0, "tensor {}: offset {offset} is not aligned to {alignment}", spec.name);
            let size = spec.bytes()?;
            let data = base.checked_add(offset).and_then(|start| Some(start..start.checked_add(size)?));
            Ok(TensorInfo {
                data: data.ok_or_else(|| err!("tensor {}: offset {offset} is too large", spec.name))?,
                spec,
            })
        };
        Ok(Self { magic, version, metadata, tensors: tensors.into_iter().map(locate).collect::<Result<_>>()? })
    }

    /// Checks that a file of `len` bytes holds every tensor, each in bytes of its own.
    fn check_data(&self, len: usize) -> Result<()> {
        let mut in_file_order: Vec<_> = self.tensors.iter().collect();
        in_file_order.sort_by_key(|tensor| (tensor.data.start, tensor.data.end));
        let mut end = 0;
        for TensorInfo { spec, data } in in_file_order {
            let name = &spec.name;
            ensure!(data.end <= len, "the file is cut short: tensor {name} ends at byte {} of {len}", data.end);
            ensure!(data.start >= end, "tensor {name} overlaps the one before it");
            end = data.end;
        }
        Ok(())
    }
}

struct Input<'a> {
    bytes: &'a [u8],
    at: usize,
    name_bytes: usize,
}

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.bytes[self.at..].get(..len) else {
            bail!("the file is cut short: {len} bytes are needed at byte {} of {}", self.at, self.bytes.len());
        };
        self.at += len;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let taken = self.take(N)?;
        Ok(std::array::from_fn(|index| taken[index]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX))
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.size()?;
        self.take(len)
    }

    fn name(&mut self) -> Result<&'a str> {
        let at = self.at;
        let name = str::from_utf8(self.string()?).ok().filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
        self.name_bytes += name.map_or(0, str::len);
        ensure!(self.name_bytes <= MAX_ALL_NAME_BYTES, "the file's names pass the limit of {MAX_ALL_NAME_BYTES} bytes");
        name.ok_or_else(|| err!("the name at byte {at} is empty, too long or not UTF-8"))
    }

    fn value_type(&mut self) -> Result<ValueType> {
        let id = self.u32()?;
        ValueType::from_id(id).ok_or_else(|| err!("unknown value type {id}"))
    }

    fn value(&mut self) -> Result<Value> {
        match self.value_type()? {
            ValueType::Array => self.array().map(Value::Array),
            ValueType::String => try_copied(self.string()?).map(Value::String),
            kind => Value::decode(kind, self.take(kind.size().unwrap_or(0))?).ok_or_else(|| err!("bad {kind:?} value")),
        }
    }

    fn array(&mut self) -> Result<Array> {
        let (element, len) = (self.value_type()?, self.size()?);
        ensure!(element != ValueType::Array, "arrays of arrays are not supported");
        if let Some(size) = element.size() {
            return Ok(Array { element, data: try_copied(self.take(len.saturating_mul(size))?)?, ends: Vec::new() });
        }
        let (mut data, mut ends) = (Vec::new(), Vec::new());
        for _ in 0..len {
            let text = self.string()?;
            data.try_reserve(text.len())?;
            ends.try_reserve(1)?;
            data.extend_from_slice(text);
            ends.push(data.len());
        }
        Ok(Array { element, data, ends })
    }

    fn tensor(&mut self, name: &str) -> Result<(TensorSpec, usize)> {
        let dimensions = self.u32()?;
        ensure!(dimensions <= MAX_DIMENSIONS, "{dimensions} dimensions; the limit is {MAX_DIMENSIONS}");
        let shape = (0..dimensions).map(|_| self.size()).collect::<Result<_>>()?;
        let id = self.u32()?;
        let dtype = DType::from_id(id).ok_or_else(|| err!("unsupported tensor type {id}"))?;
        Ok((TensorSpec { name: name.to_owned(), dtype, shape }, self.size()?))
    }
}
