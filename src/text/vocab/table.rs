//! The tokens of a vocabulary, by id and by text.

use std::ffi::CStr;

use ahash::RandomState;
use hashbrown::HashTable;
use hearth_base::{Result, err};

use super::{Attr, Token, buffer};

/// Many short strings in one allocation, each followed by a NUL so that C can borrow it.
#[derive(Default)]
pub(super) struct Strings {
    bytes: Vec<u8>,
    /// One past each string's NUL.
    ends: Vec<u32>,
}

impl Strings {
    pub fn push(&mut self, text: &[u8]) -> Result<()> {
        buffer::append(&mut self.bytes, text)?;
        buffer::push(&mut self.bytes, 0)?;
        let end = u32::try_from(self.bytes.len()).map_err(|_| err!("the vocabulary holds more than 4 GiB of text"))?;
        buffer::push(&mut self.ends, end)
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    fn with_nul(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    pub fn at(&self, index: usize) -> &[u8] {
        let text = self.with_nul(index);
        &text[..text.len() - 1]
    }

    pub fn c_str(&self, index: usize) -> &CStr {
        CStr::from_bytes_until_nul(self.with_nul(index)).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.at(index))
    }
}

/// Text, score and attributes of every token. Ids passed to its methods must be in range.
#[derive(Default)]
pub(super) struct TokenTable {
    pub texts: Strings,
    pub scores: Vec<f32>,
    pub attrs: Vec<Attr>,
    by_text: HashTable<Token>,
    hasher: RandomState,
}

impl TokenTable {
    /// Indexes `texts`. Where two tokens have the same text, the later one is found.
    pub fn new(texts: Strings, scores: Vec<f32>, attrs: Vec<Attr>) -> Result<Self> {
        let hasher = RandomState::new();
        let hash_of = |token: &Token| hasher.hash_one(texts.at(*token as usize));
        let mut by_text = HashTable::new();
        by_text.try_reserve(texts.len(), hash_of).map_err(|_| err!("out of memory"))?;
        for (token, text) in (0..).zip(texts.iter()) {
            let same_text = |other: &Token| texts.at(*other as usize) == text;
            by_text.entry(hasher.hash_one(text), same_text, hash_of).insert(token);
        }
        Ok(Self { texts, scores, attrs, by_text, hasher })
    }

    pub fn len(&self) -> usize {
        self.texts.len()
    }

    pub fn ids(&self) -> std::ops::Range<Token> {
        0..self.len() as Token
    }

    pub fn text(&self, token: Token) -> &[u8] {
        self.texts.at(token as usize)
    }

    pub fn attr(&self, token: Token) -> Attr {
        self.attrs[token as usize]
    }

    pub fn attr_mut(&mut self, token: Token) -> &mut Attr {
        &mut self.attrs[token as usize]
    }

    pub fn find(&self, text: &[u8]) -> Option<Token> {
        let hash = self.hasher.hash_one(text);
        self.by_text.find(hash, |&token| self.text(token) == text).copied()
    }

    /// The token spelled `<0xNN>`.
    pub fn find_byte(&self, byte: u8) -> Option<Token> {
        self.find(format!("<0x{byte:02X}>").as_bytes())
    }
}
