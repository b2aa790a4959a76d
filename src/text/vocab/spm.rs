//! SentencePiece's BPE: join the neighbours that form the best-scoring token until none do.
//!
//! Ties go to the leftmost pair, which a ranked list of merges cannot express; that is why this
//! model does not use `tokenizers`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hearth_base::{Result, err};

use super::table::TokenTable;
use super::unicode::{SPACE_MARK, announced_len};
use super::{Token, buffer};

pub(super) struct Spm {
    space_prefix: bool,
    /// The token that spells each byte of a character with no token of its own.
    byte_tokens: Vec<Option<Token>>,
    /// No token reaches from one word into the next, so words can be merged one at a time.
    words_are_independent: bool,
}

impl Spm {
    pub fn new(table: &TokenTable, space_prefix: bool) -> Self {
        let spans_words = |text: &[u8]| (1..text.len()).any(|at| starts_word(text, at));
        Self {
            space_prefix,
            byte_tokens: (0..=u8::MAX).map(|byte| table.find_byte(byte).or_else(|| table.find(&[byte]))).collect(),
            words_are_independent: !table.texts.iter().any(spans_words),
        }
    }

    pub fn byte_token(&self, byte: u8) -> Option<Token> {
        self.byte_tokens[usize::from(byte)]
    }

    pub fn encode(&self, table: &TokenTable, text: &[u8], out: &mut Vec<Token>) -> Result<()> {
        let mut escaped = buffer::with_capacity(text.len() + SPACE_MARK.len())?;
        if self.space_prefix {
            escaped.extend_from_slice(SPACE_MARK);
        }
        buffer::append_replacing(&mut escaped, text, b" ", SPACE_MARK)?;

        let mut merger = Merger::default();
        let mut start = 0;
        let mut at = 0;
        while at < escaped.len() {
            at += announced_len(&escaped[at..]);
            if at == escaped.len() || (self.words_are_independent && starts_word(&escaped, at)) {
                let word = &escaped[start..at];
                merger.merge(table, word)?;
                for symbol in merger.symbols(word) {
                    self.emit(table, symbol, out)?;
                }
                start = at;
            }
        }
        Ok(())
    }

    fn emit(&self, table: &TokenTable, symbol: &[u8], out: &mut Vec<Token>) -> Result<()> {
        if let Some(token) = table.find(symbol) {
            return buffer::push(out, token);
        }
        for &byte in symbol {
            let token =
                self.byte_token(byte).ok_or_else(|| err!("the vocabulary has no token for byte 0x{byte:02X}"))?;
            buffer::push(out, token)?;
        }
        Ok(())
    }
}

/// Whether a run of space marks begins at `at`.
fn starts_word(text: &[u8], at: usize) -> bool {
    text[at..].starts_with(SPACE_MARK) && !text[..at].ends_with(SPACE_MARK)
}

/// The symbol that starts at a byte offset.
#[derive(Clone, Copy, Default)]
struct Symbol {
    /// Zero where no symbol starts.
    len: usize,
    previous: usize,
}

/// Two neighbours that form a token. The greatest is merged first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    score: i32,
    start: Reverse<usize>,
    len: usize,
}

/// Scratch space that is reused from word to word.
#[derive(Default)]
struct Merger {
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Pair>,
}

impl Merger {
    fn merge(&mut self, table: &TokenTable, word: &[u8]) -> Result<()> {
        self.symbols.clear();
        self.symbols.try_reserve(word.len())?;
        self.symbols.resize(word.len(), Symbol::default());
        let (mut previous, mut at) = (0, 0);
        while at < word.len() {
            let len = announced_len(&word[at..]);
            self.symbols[at] = Symbol { len, previous };
            if at > 0 {
                self.offer(table, word, previous)?;
            }
            (previous, at) = (at, at + len);
        }

        while let Some(Pair { start: Reverse(start), len, .. }) = self.queue.pop() {
            // A pair is stale once either half has merged with something else.
            if self.pair_len(start) != Some(len) {
                continue;
            }
            let right = start + self.symbols[start].len;
            self.symbols[right].len = 0;
            self.symbols[start].len = len;
            if let Some(next) = self.symbols.get_mut(start + len) {
                next.previous = start;
            }
            if start > 0 {
                self.offer(table, word, self.symbols[start].previous)?;
            }
            self.offer(table, word, start)?;
        }
        Ok(())
    }

    /// The joint length of the symbol at `start` and the next one.
    fn pair_len(&self, start: usize) -> Option<usize> {
        let left = self.symbols[start].len;
        let right = self.symbols.get(start + left)?.len;
        (left > 0).then_some(left + right)
    }

    fn offer(&mut self, table: &TokenTable, word: &[u8], start: usize) -> Result<()> {
        if let Some(len) = self.pair_len(start)
            && let Some(token) = table.find(&word[start..start + len])
        {
            self.queue.try_reserve(1)?;
            let score = ordered(table.scores[token as usize]);
            self.queue.push(Pair { score, start: Reverse(start), len });
        }
        Ok(())
    }

    fn symbols<'a>(&self, word: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut at = 0;
        std::iter::from_fn(move || {
            let start = at;
            at += self.symbols.get(start)?.len;
            Some(&word[start..at])
        })
    }
}

/// An integer that sorts as `score` does, with both zeros equal.
fn ordered(score: f32) -> i32 {
    let magnitude = score.abs().to_bits() as i32;
    if score.is_sign_negative() { -magnitude } else { magnitude }
}
