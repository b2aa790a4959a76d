//! SentencePiece's precompiled normalization rules.
//!
//! The blob is a 32-bit size, a darts-clone double-array trie of that many bytes, and the
//! NUL-terminated replacements that its leaves point into.

use std::ffi::CStr;

use hearth_base::{Error, Result, err};

use super::{MAX_TOKEN_BYTES, buffer};

#[derive(Default)]
pub(super) struct CharsMap {
    units: Vec<Unit>,
    replacements: Vec<u8>,
}

/// One cell of the double array: an inner node, or (with the top bit set) a leaf's value.
#[derive(Clone, Copy)]
struct Unit(u32);

impl Unit {
    const IS_VALUE: u32 = 1 << 31;
    const WIDE_OFFSET: u32 = 1 << 9;
    const HAS_LEAF: u32 = 1 << 8;

    fn is_reached_by(self, byte: u8) -> bool {
        self.0 & (Self::IS_VALUE | 0xFF) == u32::from(byte)
    }

    /// XOR with the node's index gives its leaf; XOR with a byte as well gives that child.
    fn offset(self) -> usize {
        let shift = if self.0 & Self::WIDE_OFFSET == 0 { 0 } else { 8 };
        ((self.0 >> 10) << shift) as usize
    }
}

fn damaged() -> Error {
    err!("tokenizer.ggml.precompiled_charsmap points outside itself, or at a replacement over {MAX_TOKEN_BYTES} bytes")
}

impl CharsMap {
    pub fn parse(blob: &[u8]) -> Result<Self> {
        let (size, rest) = blob.split_first_chunk().ok_or_else(damaged)?;
        let (trie, replacements) = rest
            .split_at_checked(u32::from_le_bytes(*size) as usize)
            .filter(|(_, replacements)| !replacements.is_empty())
            .ok_or_else(damaged)?;
        let mut map = Self::default();
        map.units.try_reserve(trie.len() / 4)?;
        map.units.extend(trie.as_chunks().0.iter().map(|&unit| Unit(u32::from_le_bytes(unit))));
        buffer::append(&mut map.replacements, replacements)?;
        Ok(map)
    }

    /// The longest rule that `text` starts with: the bytes that it consumes, and their replacement.
    pub fn longest_rule(&self, text: &[u8]) -> Result<Option<(usize, &[u8])>> {
        let Some(root) = self.units.first() else {
            return Ok(None);
        };
        let unit = |index: usize| self.units.get(index).copied().ok_or_else(damaged);
        let mut base = root.offset();
        let mut longest = None;
        for (len, &byte) in (1..=MAX_TOKEN_BYTES).zip(text).take_while(|&(_, &byte)| byte != 0) {
            let index = base ^ usize::from(byte);
            let node = unit(index)?;
            if !node.is_reached_by(byte) {
                break;
            }
            base = index ^ node.offset();
            if node.0 & Unit::HAS_LEAF != 0 {
                longest = Some((len, unit(base)?.0 & !Unit::IS_VALUE));
            }
        }
        let Some((len, start)) = longest else {
            return Ok(None);
        };
        let tail = self.replacements.get(start as usize..).ok_or_else(damaged)?;
        let replacement =
            CStr::from_bytes_until_nul(&tail[..tail.len().min(MAX_TOKEN_BYTES + 1)]).map_err(|_| damaged())?;
        Ok(Some((len, replacement.to_bytes())))
    }
}
