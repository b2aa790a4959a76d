//! One text's progress through a grammar.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hearth_base::{Result, err};

use super::parser;
use super::token_filter::{Position, TokenFilter, TokenMask};
use crate::Token;
use crate::vocab::Vocab;

/// Follows a text token by token and says which tokens the grammar allows next.
///
/// Clones move independently but share what has been worked out, so cloning is cheap.
#[derive(Clone)]
pub struct Matcher {
    vocab: Arc<Vocab>,
    filter: Arc<Mutex<TokenFilter>>,
    position: Position,
}

impl Matcher {
    /// Compiles the GBNF `text`, starting at the rule named `root`.
    pub fn new(vocab: Arc<Vocab>, text: &[u8], root: &[u8]) -> Result<Self> {
        let filter = TokenFilter::new(vocab.clone(), parser::parse(text, root, Some(&vocab))?)?;
        Ok(Self { vocab, position: filter.start(), filter: Arc::new(Mutex::new(filter)) })
    }

    /// The vocabulary whose tokens are matched.
    pub fn vocab(&self) -> &Vocab {
        &self.vocab
    }

    /// Goes back to the empty text.
    pub fn reset(&mut self) {
        let start = self.filter().start();
        self.position = start;
    }

    /// Whether the text so far is a whole sentence of the grammar.
    pub fn is_complete(&self) -> bool {
        self.filter().is_complete(self.position)
    }

    /// Whether `token` may come next. End-of-generation tokens may once the text is complete.
    pub fn allows(&mut self, token: Token) -> Result<bool> {
        self.trim_cache()?;
        Ok(self.filter().allows(self.position, token)?)
    }

    /// Every token that may come next.
    pub fn allowed(&mut self) -> Result<Arc<TokenMask>> {
        self.trim_cache()?;
        self.filter().mask(self.position)
    }

    /// Appends `token` to the text. A token that does not fit is an error and changes nothing.
    pub fn accept(&mut self, token: Token) -> Result<()> {
        if !self.vocab.is_eog(token) {
            self.accept_from(token, 0)
        } else if self.is_complete() {
            Ok(())
        } else {
            Err(err!("token {token} ends the text before the grammar is complete"))
        }
    }

    /// Appends `token` without the first `skipped` bytes of its piece.
    pub(crate) fn accept_from(&mut self, token: Token, skipped: usize) -> Result<()> {
        self.trim_cache()?;
        let piece = self.vocab.token_to_piece(token, 0, true)?.get(skipped..).unwrap_or_default();
        let next = self.filter().advance(self.position, token, piece)?;
        self.position = next.ok_or_else(|| {
            let piece = String::from_utf8_lossy(piece);
            err!("the grammar does not allow token {token} ({piece:?}) here")
        })?;
        Ok(())
    }

    fn filter(&self) -> MutexGuard<'_, TokenFilter> {
        self.filter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves to a fresh filter when the shared one is full; clones keep theirs until they do too.
    fn trim_cache(&mut self) -> Result<()> {
        let successor = self.filter().successor(self.position)?;
        if let Some((filter, position)) = successor {
            self.filter = Arc::new(Mutex::new(filter));
            self.position = position;
        }
        Ok(())
    }
}
