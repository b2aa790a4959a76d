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

/// Finds strings by their text. It holds only positions, so each call names the [`Strings`] again.
#[derive(Default)]
pub(super) struct Index {
    positions: HashTable<u32>,
    hasher: RandomState,
}

impl Index {
    /// An empty index with room for all of `strings`.
    pub fn with_room_for(strings: &Strings) -> Result<Self> {
        let mut index = Self::default();
        let hash_of = |position: &u32| index.hasher.hash_one(strings.at(*position as usize));
        index.positions.try_reserve(strings.len(), hash_of).map_err(|_| err!("out of memory"))?;
        Ok(index)
    }

    /// Adds the string at `position`, unless its text is already there. Says whether it did.
    pub fn insert(&mut self, strings: &Strings, position: usize) -> bool {
        let text = strings.at(position);
        let same_text = |other: &u32| strings.at(*other as usize) == text;
        let hash_of = |other: &u32| self.hasher.hash_one(strings.at(*other as usize));
        let entry = self.positions.entry(self.hasher.hash_one(text), same_text, hash_of);
        *entry.or_insert(position as u32).get() == position as u32
    }

    pub fn find(&self, strings: &Strings, text: &[u8]) -> Option<u32> {
        self.positions.find(self.hasher.hash_one(text), |&position| strings.at(position as usize) == text).copied()
    }
}

/// Text, score and attributes of every token. Ids passed to its methods must be in range.
#[derive(Default)]
pub(super) struct TokenTable {
    pub texts: Strings,
    pub scores: Vec<f32>,
    pub attrs: Vec<Attr>,
    by_text: Index,
}

impl TokenTable {
    /// Indexes `texts`. Where two tokens have the same text, the later one is found.
    pub fn new(texts: Strings, scores: Vec<f32>, attrs: Vec<Attr>) -> Result<Self> {
        let mut by_text = Index::with_room_for(&texts)?;
        for position in (0..texts.len()).rev() {
            by_text.insert(&texts, position);
        }
        Ok(Self { texts, scores, attrs, by_text })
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
        self.by_text.find(&self.texts, text).map(|position| position as Token)
    }

    /// The token spelled `<0xNN>`.
    pub fn find_byte(&self, byte: u8) -> Option<Token> {
        self.find(format!("<0x{byte:02X}>").as_bytes())
    }
}
