//! What a token is for.

use std::ops::{BitOr, BitOrAssign};

/// A set of token attributes, with the bit values of `llama_token_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attr(u16);

impl Attr {
    /// No attribute at all.
    pub const UNDEFINED: Self = Self(0);
    /// Stands for text that the vocabulary cannot spell.
    pub const UNKNOWN: Self = Self(1);
    /// Reserved or padding.
    pub const UNUSED: Self = Self(1 << 1);
    /// Ordinary text.
    pub const NORMAL: Self = Self(1 << 2);
    /// Recognised and rendered only on request.
    pub const CONTROL: Self = Self(1 << 3);
    /// An added token, always recognised and rendered verbatim.
    pub const USER_DEFINED: Self = Self(1 << 4);
    /// One raw byte, spelled `<0xNN>`.
    pub const BYTE: Self = Self(1 << 5);
    /// Swallows the whitespace before it.
    pub const LSTRIP: Self = Self(1 << 7);
    /// Swallows the whitespace after it.
    pub const RSTRIP: Self = Self(1 << 8);

    /// Tokens that need `parse_special` to be read and `special` to be written.
    pub(super) const HIDDEN: Self = Self(Self::UNKNOWN.0 | Self::CONTROL.0);
    /// Tokens that are cut out of the text before the tokenizer sees it.
    pub(super) const SPECIAL: Self = Self(Self::HIDDEN.0 | Self::USER_DEFINED.0);

    /// Reads an entry of `tokenizer.ggml.token_type`.
    pub(super) fn from_token_type(token_type: i32) -> Self {
        match token_type {
            1 => Self::NORMAL,
            2 => Self::UNKNOWN,
            3 => Self::CONTROL,
            4 => Self::USER_DEFINED,
            5 => Self::UNUSED,
            6 => Self::BYTE,
            _ => Self::UNDEFINED,
        }
    }

    /// The set as a `llama_token_attr` value.
    pub const fn bits(self) -> i32 {
        self.0 as i32
    }

    /// Whether the two sets share an attribute.
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Attr {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Attr {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
