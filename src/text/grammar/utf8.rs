//! UTF-8 decoding that can stop between tokens, in the middle of a character.

use std::ops::RangeInclusive;

/// The start of a character; the default is the gap between two characters.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Partial {
    bits: u32,
    missing_bytes: u32,
}

pub(super) enum Decoded {
    Char(u32),
    Partial(Partial),
    /// A misplaced byte, or NUL, which no grammar lets through.
    Invalid,
}

impl Partial {
    pub fn is_empty(self) -> bool {
        self.missing_bytes == 0
    }

    #[inline]
    pub fn push(self, byte: u8) -> Decoded {
        let (bits, missing_bytes) = match (self.missing_bytes, byte) {
            (0, 0x00..=0x7F) => (byte.into(), 0),
            (0, 0xC0..=0xDF) => (u32::from(byte & 0x1F), 1),
            (0, 0xE0..=0xEF) => (u32::from(byte & 0x0F), 2),
            (0, 0xF0..=0xFF) => (u32::from(byte & 0x0F), 3),
            (1.., 0x80..=0xBF) => (self.bits << 6 | u32::from(byte & 0x3F), self.missing_bytes - 1),
            _ => return Decoded::Invalid,
        };
        match (bits, missing_bytes) {
            (0, 0) => Decoded::Invalid,
            (_, 0) => Decoded::Char(bits),
            _ => Decoded::Partial(Self { bits, missing_bytes }),
        }
    }

    /// What is left unfinished after `bytes`, unless they are invalid here.
    pub fn after(self, bytes: &[u8]) -> Option<Self> {
        bytes.iter().try_fold(self, |partial, &byte| match partial.push(byte) {
            Decoded::Char(_) => Some(Self::default()),
            Decoded::Partial(partial) => Some(partial),
            Decoded::Invalid => None,
        })
    }

    /// Whether the valid `bytes` reach the end of at least one character.
    pub fn completed_by(self, bytes: &[u8]) -> bool {
        match bytes.first().map(|&first| self.push(first)) {
            Some(Decoded::Partial(rest)) => bytes.len() > rest.missing_bytes as usize,
            first => first.is_some(),
        }
    }

    /// The code points that this start can become, without those that have a shorter encoding.
    pub fn completions(self) -> Option<RangeInclusive<u32>> {
        let open_bits = 6 * self.missing_bytes;
        let first = self.bits << open_bits;
        let last = first | ((1 << open_bits) - 1);
        let shortest = [0, 0x80, 0x800, 0x1_0000][self.missing_bytes as usize];
        Some(first.max(shortest)..=last).filter(|span| !span.is_empty())
    }
}
