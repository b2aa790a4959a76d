//! A streaming writer: the header first, then each tensor's data in order.

use super::value::encode_string;
use super::{Magic, Metadata, TensorSpec, alignment};
use crate::{Result, ensure};
use std::io::{self, Read, Write};

pub struct Writer<W> {
    out: W,
    alignment: usize,
    /// The sizes of the tensors that are not finished, the current one last.
    sizes: Vec<usize>,
    written: usize,
}

impl<W: Write> Writer<W> {
    /// Writes a version 3 header that lists `tensors`.
    pub fn new(mut out: W, magic: Magic, metadata: &Metadata, tensors: &[TensorSpec]) -> Result<Self> {
        let alignment = alignment(metadata)?;
        let mut header = magic.bytes().to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend([tensors.len(), metadata.iter().len()].into_iter().flat_map(|n| (n as u64).to_le_bytes()));
        for (key, value) in metadata.iter() {
            encode_string(key.as_bytes(), &mut header);
            header.extend((value.value_type() as u32).to_le_bytes());
            value.encode(&mut header);
        }
        let (mut sizes, mut offset) = (Vec::new(), 0);
        for tensor in tensors {
            encode_string(tensor.name.as_bytes(), &mut header);
            header.extend((tensor.shape.len() as u32).to_le_bytes());
            header.extend(tensor.shape.iter().flat_map(|&len| (len as u64).to_le_bytes()));
            header.extend(tensor.dtype.id().to_le_bytes());
            header.extend((offset as u64).to_le_bytes());
            let size = tensor.bytes()?;
            offset += size.next_multiple_of(alignment);
            sizes.extend((size > 0).then_some(size));
        }
        sizes.reverse();
        out.write_all(&header)?;
        let mut writer = Self { out, alignment, sizes, written: 0 };
        writer.pad(header.len())?;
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
