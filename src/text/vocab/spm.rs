//! SentencePiece's BPE: join the neighbours that form the best-scoring token until none do.
//!
//! Ties go to the leftmost pair, which a ranked list of merges cannot express; that is why this
//! model does not use `tokenizers`.

use hearth_base::{Result, err};

use super::merger::Merger;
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
                merger.merge(word, |pair, _| table.find(pair).map(|token| ordered(table.scores[token as usize])))?;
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

/// An integer that sorts as `score` does, with both zeros equal.
fn ordered(score: f32) -> i64 {
    let magnitude = i64::from(score.abs().to_bits());
    if score.is_sign_negative() { -magnitude } else { magnitude }
}
