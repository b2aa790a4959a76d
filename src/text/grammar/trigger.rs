//! Finds the point in a text at which a lazy grammar takes over.

use std::sync::Arc;

use hearth_base::{Result, ensure};

use super::matcher::Matcher;
use super::pattern::{Haystack, MAX_ELEMENTS, Patterns};
use super::sieve::Sieve;
use crate::Token;

/// The tokens and text patterns that switch a lazy grammar on.
pub struct Triggers {
    tokens: Vec<Token>,
    patterns: Patterns,
}

impl Triggers {
    /// `patterns` are ECMAScript regular expressions over bytes. The grammar starts at a trigger
    /// token, or at a match's first non-empty group, or else at the start of the match.
    pub fn new(tokens: &[Token], patterns: &[&[u8]]) -> Result<Self> {
        Ok(Self { tokens: tokens.to_vec(), patterns: Patterns::new(patterns)? })
    }

    /// Triggers on `tokens`, and on the earliest of the literal `words`.
    pub fn with_words(tokens: &[Token], words: &[&[u8]]) -> Result<Self> {
        if words.is_empty() {
            return Self::new(tokens, &[]);
        }
        let bytes: usize = words.iter().map(|word| word.len() + 1).sum();
        ensure!(bytes <= MAX_ELEMENTS, "the trigger words have {bytes} bytes; the limit is {MAX_ELEMENTS}");
        let escape = |word: &&[u8]| word.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        Self::new(tokens, &[words.iter().map(escape).collect::<Vec<String>>().join("|").as_bytes()])
    }
}

/// The text generated while waiting for a trigger.
#[derive(Clone)]
pub(crate) struct TriggerWatch {
    triggers: Arc<Triggers>,
    text: Haystack,
    sieve: Sieve,
    tokens: Vec<Token>,
    fired: bool,
}

impl TriggerWatch {
    pub fn new(triggers: Triggers) -> Self {
        let sieve = triggers.patterns.sieve();
        Self { triggers: Arc::new(triggers), text: Haystack::default(), sieve, tokens: Vec::new(), fired: false }
    }

    pub fn is_waiting(&self) -> bool {
        !self.fired
    }

    pub fn reset(&mut self) {
        self.text = Haystack::default();
        self.sieve.reset();
        self.tokens = Vec::new();
        self.fired = false;
    }

    /// Adds `token` to the text. If a trigger fires, `matcher` gets the text from there on. If the grammar forbids that
    /// text, nothing changes.
    pub fn accept(&mut self, token: Token, matcher: &mut Matcher) -> Result<()> {
        let piece = matcher.vocab().token_to_piece(token, 0, true)?;
        if self.triggers.tokens.contains(&token) {
            return matcher.accept_from(token, 0).map(|()| self.fire());
        }
        if self.triggers.patterns.is_empty() {
            return Ok(());
        }
        self.tokens.try_reserve(1)?;
        let more = self.text.extend(piece)?;
        self.tokens.push(token);
        if !self.sieve.passes(more) {
            return Ok(());
        }
        let Some(start) = self.triggers.patterns.find(&self.text)? else { return Ok(()) };
        match self.replayed(start, matcher.clone()) {
            Ok(moved) => *matcher = moved,
            Err(cause) => {
                self.text.retract(piece.len());
                self.tokens.pop();
                // It cannot take the piece back.
                self.sieve.open();
                return Err(cause);
            }
        }
        self.fire();
        Ok(())
    }

    /// `matcher` after the text from byte `start` on.
    fn replayed(&self, start: usize, mut matcher: Matcher) -> Result<Matcher> {
        let mut end = 0;
        for &token in &self.tokens {
            let skipped = start.saturating_sub(end);
            end += matcher.vocab().token_to_piece(token, 0, true)?.len();
            if end > start {
                matcher.accept_from(token, skipped)?;
            }
        }
        Ok(matcher)
    }

    fn fire(&mut self) {
        self.reset();
        self.fired = true;
    }
}
