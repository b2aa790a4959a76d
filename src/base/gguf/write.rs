//! A streaming writer: the header first, then each tensor's data in order.

use super::value::encode_string;
use super::{Magic, Metadata, TensorSpec, alignment};
use crate::{Result, ensure, err};
use std::io::{self, BufWriter, Read, Write};

/// A huge page. Every tensor is padded to the alignment.
const MAX_ALIGNMENT: usize = 1 << 21;

pub struct Writer<W> {
    out: W,
    alignment: usize,
    /// The sizes of the tensors that are not finished, the current one last.
    sizes: Vec<usize>,
    written: usize,
}

impl<W: Write> Writer<W> {
    /// Writes a version 3 header that lists `tensors`.
    pub fn new(out: W, magic: Magic, metadata: &Metadata, tensors: &[TensorSpec]) -> Result<Self> {
        let alignment = alignment(metadata)?;
        ensure!(alignment <= MAX_ALIGNMENT, "general.alignment is {alignment}; the limit is {MAX_ALIGNMENT}");
        let mut header = Counted { out: BufWriter::new(out), bytes: 0 };
        header.write_all(magic.bytes())?;
        header.write_all(&3u32.to_le_bytes())?;
        header.sizes([tensors.len(), metadata.iter().len()])?;
        for (key, value) in metadata.iter() {
            encode_string(key.as_bytes(), &mut header)?;
            header.write_all(&(value.value_type() as u32).to_le_bytes())?;
            value.encode(&mut header)?;
        }
        let (mut sizes, mut offset) = (Vec::new(), 0);
        for tensor in tensors {
            encode_string(tensor.name.as_bytes(), &mut header)?;
            header.write_all(&(tensor.shape.len() as u32).to_le_bytes())?;
            header.sizes(tensor.shape.iter().copied())?;
            header.write_all(&tensor.dtype.id().to_le_bytes())?;
            header.sizes([offset])?;
            let size = tensor.bytes()?;
            offset = size
                .checked_next_multiple_of(alignment)
                .and_then(|size| offset.checked_add(size))
                .ok_or_else(|| err!("the tensors are too large for one file"))?;
            sizes.extend((size > 0).then_some(size));
        }
        sizes.reverse();
        let out = header.out.into_inner().map_err(io::IntoInnerError::into_error)?;
        let mut writer = Self { out, alignment, sizes, written: 0 };
        writer.pad(header.bytes)?;
        Ok(writer)
    }

    /// Appends all or part of the current tensor's data.
    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        let size = self.sizes.last().copied().unwrap_or(0);
        ensure!(self.written + data.len() <= size, "more tensor data than the header announces");
        self.out.write_all(data)?;
        self.written += data.len();
        if self.written == size && !data.is_empty() {
            self.sizes.pop();
            self.written = 0;
            self.pad(size)?;
        }
        Ok(())
    }

    /// Checks that every tensor was written, and gives the output back.
    pub fn finish(self) -> Result<W> {
        ensure!(self.sizes.is_empty(), "{} tensors were announced but not written", self.sizes.len());
        Ok(self.out)
    }

    fn pad(&mut self, after: usize) -> io::Result<()> {
        let padding = after.next_multiple_of(self.alignment) - after;
        io::copy(&mut io::repeat(0).take(padding as u64), &mut self.out).map(drop)
    }
}

struct Counted<W> {
    out: W,
    bytes: usize,
}

impl<W: Write> Counted<W> {
    fn sizes(&mut self, sizes: impl IntoIterator<Item = usize>) -> io::Result<()> {
        sizes.into_iter().try_for_each(|size| self.write_all(&(size as u64).to_le_bytes()))
    }
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).inspect(|written| self.bytes += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
