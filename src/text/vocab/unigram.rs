//! SentencePiece's Unigram model (T5, XLM-R): the segmentation with the highest total score.

use hearth_base::Result;
use hearth_base::sys::try_filled;

use super::charsmap::CharsMap;
use super::table::TokenTable;
use super::trie::Trie;
use super::unicode::{self, SPACE_MARK, announced_len};
use super::{Attr, Token, buffer, required};

/// How far below the rarest token an unknown character scores.
const UNKNOWN_PENALTY: f32 = 10.0;

/// How text is rewritten before it is segmented.
pub(super) struct Normalization {
    pub rules: CharsMap,
    pub compose: bool,
    pub space_prefix: bool,
    pub collapse_spaces: bool,
}

pub(super) struct Unigram {
    normalization: Normalization,
    tokens: Trie,
    /// Text that follows one of these is kept from the normalization rules.
    user_defined: Trie,
    unknown: Option<Token>,
    unknown_score: f32,
}

/// The last step of the best segmentation that ends at some offset.
#[derive(Clone, Copy)]
struct Step {
    total: f64,
    len: u32,
    token: Token,
}

/// Marks a step over an unknown character until the path is read back.
const UNKNOWN_STEP: Token = -1;

impl Unigram {
    pub fn new(table: &TokenTable, unknown: Option<Token>, normalization: Normalization) -> Result<Self> {
        let with = |attr| table.ids().filter(move |&token| table.attr(token).intersects(attr));
        let trie = |attr| Trie::new(with(attr).map(|token| (table.text(token), token)));
        let scores = with(Attr::NORMAL).map(|token| table.scores[token as usize]);
        Ok(Self {
            normalization,
            tokens: trie(Attr::NORMAL | Attr::USER_DEFINED | Attr::UNUSED)?,
            user_defined: trie(Attr::USER_DEFINED)?,
            unknown,
            unknown_score: scores.fold(f32::MAX, f32::min) - UNKNOWN_PENALTY,
        })
    }

    pub fn encode(&self, table: &TokenTable, text: &[u8], out: &mut Vec<Token>) -> Result<()> {
        let text =
            if self.normalization.compose { self.normalize(&unicode::compose(text)?)? } else { self.normalize(text)? };
        let steps = self.best_steps(table, &text)?;

        let first = out.len();
        let mut end = text.len();
        while end > 0 {
            let step = steps[end];
            let token = match step.token {
                UNKNOWN_STEP => required(self.unknown, "unknown")?,
                token => token,
            };
            let repeats_unknown = Some(token) == self.unknown && out[first..].last() == Some(&token);
            if !repeats_unknown {
                buffer::push(out, token)?;
            }
            end -= step.len as usize;
        }
        out[first..].reverse();
        Ok(())
    }

    /// The Viterbi pass.
    fn best_steps(&self, table: &TokenTable, text: &[u8]) -> Result<Vec<Step>> {
        // The length of 1 keeps the walk back moving even if scores that are NaN let no step win.
        let unreached = Step { total: f64::MIN, len: 1, token: UNKNOWN_STEP };
        let mut steps = try_filled(text.len() + 1, unreached)?;
        steps[0].total = 0.0;
        let mut at = 0;
        while at < text.len() {
            let so_far = steps[at].total;
            let mut offer = |len: usize, token, score: f32| {
                let total = so_far + f64::from(score);
                if total > steps[at + len].total {
                    steps[at + len] = Step { total, len: len as u32, token };
                }
            };
            let char_len = announced_len(&text[at..]);
            let mut char_has_token = false;
            for (len, token) in self.tokens.prefixes(&text[at..]) {
                char_has_token |= len == char_len;
                // Scores are log probabilities, so zero makes an added token the first choice.
                let added = table.attr(token).intersects(Attr::USER_DEFINED);
                offer(len, token, if added { 0.0 } else { table.scores[token as usize] });
            }
            if !char_has_token {
                offer(char_len, UNKNOWN_STEP, self.unknown_score);
            }
            at += char_len;
        }
        Ok(steps)
    }

    /// Applies the rules and turns spaces into space marks.
    fn normalize(&self, mut text: &[u8]) -> Result<Vec<u8>> {
        let Normalization { space_prefix, collapse_spaces, .. } = self.normalization;
        let mut out = buffer::with_capacity(text.len())?;
        let mut mark_is_due = space_prefix || collapse_spaces;
        while !text.is_empty() {
            let (consumed, replacement) = self.rewrite_start(text)?;
            text = &text[consumed..];
            for &byte in replacement {
                if byte != b' ' {
                    if std::mem::take(&mut mark_is_due) {
                        buffer::append(&mut out, SPACE_MARK)?;
                    }
                    buffer::push(&mut out, byte)?;
                } else if collapse_spaces {
                    mark_is_due = true;
                } else {
                    buffer::append(&mut out, SPACE_MARK)?;
                }
            }
        }
        Ok(out)
    }

    /// How many bytes to consume from a non-empty `text`, and what to write for them.
    fn rewrite_start<'a>(&'a self, text: &'a [u8]) -> Result<(usize, &'a [u8])> {
        let protected = self.user_defined.walk(text).count();
        if protected > 0 {
            return Ok((protected, &text[..protected]));
        }
        if let Some(rule) = self.normalization.rules.longest_rule(text)? {
            return Ok(rule);
        }
        Ok(match unicode::decode(text) {
            Some((_, len)) => (len, &text[..len]),
            None => (1, "\u{FFFD}".as_bytes()),
        })
    }
}
