//! The directory of an uncompressed zip, whose members can be used where they lie.

use super::{number, take};
use crate::{Result, ensure, err};

const MAX_ENTRIES: usize = 1 << 20;
const END_BYTES: usize = 22;
const LOCATOR_BYTES: usize = 20;
/// In a 32-bit field, this means that the value is in the zip64 extra field.
const SEE_ZIP64: usize = u32::MAX as usize;

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub data: &'a [u8],
}

pub fn entries(file: &[u8]) -> Result<Vec<Entry<'_>>> {
    let (count, mut offset) = find_directory(file)?;
    ensure!(count <= MAX_ENTRIES, "the archive claims {count} members; the limit is {MAX_ENTRIES}");
    (0..count).map(|_| next_entry(file, &mut offset)).collect()
}

/// A record's bytes and all that follow them.
#[derive(Clone, Copy)]
struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    fn at(file: &'a [u8], offset: usize, signature: &[u8; 4]) -> Result<Self> {
        let bytes = file.get(offset..).filter(|bytes| bytes.starts_with(signature));
        bytes.map(Self).ok_or_else(|| err!("the archive is damaged at byte {offset}"))
    }

    fn bytes(self, offset: usize, len: usize) -> Result<&'a [u8]> {
        take(&mut self.0.get(offset..).unwrap_or_default(), len)
    }

    fn field(self, offset: usize, width: usize) -> Result<usize> {
        number(&mut self.bytes(offset, width)?, width)
    }
}

/// The number of members, and where their list starts.
fn find_directory(file: &[u8]) -> Result<(usize, usize)> {
    // A comment of up to 64 KiB may follow the end record.
    let mut candidates = (0..=file.len().saturating_sub(END_BYTES)).rev().take(1 << 16);
    let found = candidates.find(|&offset| file[offset..].starts_with(b"PK\x05\x06"));
    let offset = found.ok_or_else(|| err!("the file is cut short: its zip directory is missing"))?;
    if let Ok(locator) = Record::at(file, offset.saturating_sub(LOCATOR_BYTES), b"PK\x06\x07") {
        let end = Record::at(file, locator.field(8, 8)?, b"PK\x06\x06")?;
        return Ok((end.field(32, 8)?, end.field(48, 8)?));
    }
    let end = Record(&file[offset..]);
    Ok((end.field(10, 2)?, end.field(16, 4)?))
}

fn next_entry<'a>(file: &'a [u8], offset: &mut usize) -> Result<Entry<'a>> {
    const LISTING_BYTES: usize = 46;
    const LOCAL_HEADER_BYTES: usize = 30;
    let listing = Record::at(file, *offset, b"PK\x01\x02")?;
    let name = listing.bytes(LISTING_BYTES, listing.field(28, 2)?)?;
    let extra = listing.bytes(LISTING_BYTES + name.len(), listing.field(30, 2)?)?;
    *offset += LISTING_BYTES + name.len() + extra.len() + listing.field(32, 2)?;
    ensure!(listing.field(10, 2)? == 0, "the archive is compressed; torch.save never compresses");

    let mut wide = zip64_values(extra)?;
    let mut widened = |at| match listing.field(at, 4)? {
        SEE_ZIP64 => number(&mut wide, 8),
        value => Ok(value),
    };
    let (size, stored_size, header) = (widened(24)?, widened(20)?, widened(42)?);
    ensure!(size == stored_size, "the archive is damaged: a member has two sizes");
    let local = Record::at(file, header, b"PK\x03\x04")?;
    let data = local.bytes(LOCAL_HEADER_BYTES + local.field(26, 2)? + local.field(28, 2)?, size)?;
    Ok(Entry { name, data })
}

fn zip64_values(mut extra: &[u8]) -> Result<&[u8]> {
    while extra.len() >= 4 {
        let (tag, len) = (number(&mut extra, 2)?, number(&mut extra, 2)?);
        let values = take(&mut extra, len)?;
        if tag == 1 {
            return Ok(values);
        }
    }
    Ok(&[])
}
