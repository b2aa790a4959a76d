//! DRY's sequence breakers: token sequences that a repetition cannot reach across.

use std::collections::BTreeSet;

use hearth_base::Result;
use rustc_hash::FxHashMap;

use crate::Token;
use crate::vocab::{Vocab, VocabKind};

/// `LLAMA_DRY_MAX_SEQ_BREAKERS`.
const MAX_BREAKERS: usize = 64;
const MAX_BREAKER_BYTES: usize = 40;
const MAX_TAIL_TOKENS: usize = 20;

/// Token sequences, grouped by their first token.
#[derive(Default)]
pub struct Breakers {
    tails: FxHashMap<Token, BTreeSet<Vec<Token>>>,
}

impl Breakers {
    /// Every way to start one of `texts` inside a token. Empty texts are ignored, long ones are
    /// cut to 40 bytes, and only the first 64 distinct ones count.
    pub fn from_texts(vocab: &Vocab, texts: &[&[u8]]) -> Result<Self> {
        let mut breakers = Self::default();
        let texts = usable(texts);
        if texts.is_empty() || vocab.kind() == VocabKind::None {
            return Ok(breakers);
        }
        let mut cuts = Vec::new();
        for text in texts {
            let mut tails = Vec::new();
            for cut in 1..text.len() {
                let mut tail = vocab.tokenize(&text[cut..], false, false)?;
                tail.truncate(MAX_TAIL_TOKENS);
                tails.push((&text[..cut], tail));
            }
            cuts.push((text, tails));
        }
        for token in 0..vocab.len() as Token {
            let word = vocab.detokenize(&[token], false, true)?;
            for (text, tails) in cuts.iter().filter(|(text, _)| word.contains(&text[0])) {
                if word.windows(text.len()).any(|window| window == *text) {
                    breakers.insert(token, &[]);
                } else {
                    let started = tails.iter().filter(|(start, _)| word.ends_with(start));
                    started.for_each(|(_, tail)| breakers.insert(token, tail));
                }
            }
        }
        Ok(breakers)
    }

    /// Adds the sequence of `head` and then `tail`.
    pub fn insert(&mut self, head: Token, tail: &[Token]) {
        self.tails.entry(head).or_default().insert(tail.to_vec());
    }

    /// Whether `token` is a breaker by itself.
    pub(super) fn is_whole(&self, token: Token) -> bool {
        self.tails.get(&token).is_some_and(|tails| tails.contains(&[][..]))
    }

    /// How many tokens follow the breaker that started last, in a history that runs newest first.
    pub(super) fn tokens_since_last(&self, history: &[Token]) -> usize {
        let since = history.iter().enumerate().find_map(|(age, head)| {
            let later = history[..age].iter().rev();
            let tails = self.tails.get(head)?.iter();
            let present = tails.filter(|tail| tail.iter().eq(later.clone().take(tail.len())));
            present.map(|tail| age - tail.len()).min()
        });
        since.unwrap_or(history.len())
    }
}

fn usable<'a>(texts: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let mut distinct = Vec::new();
    for text in texts.iter().filter(|text| !text.is_empty()) {
        let cut = &text[..text.len().min(MAX_BREAKER_BYTES)];
        if distinct.contains(&cut) {
            continue;
        }
        if distinct.len() == MAX_BREAKERS {
            hearth_base::warn!("only the first {MAX_BREAKERS} DRY sequence breakers are used");
            break;
        }
        if cut.len() < text.len() {
            hearth_base::warn!("a DRY sequence breaker was cut to {MAX_BREAKER_BYTES} bytes");
        }
        distinct.push(cut);
    }
    distinct
}
