//! One text's progress through a grammar, character by character and without a vocabulary.

use hearth_base::{Result, ensure};

use super::automaton::{Automaton, DEAD, State};
use super::parser;

/// Says whether a text is a sentence of a grammar. Token terminals never match.
pub struct Recognizer {
    automaton: Automaton,
    state: State,
}

impl Recognizer {
    /// Compiles the GBNF `text`, starting at the rule named `root`.
    pub fn new(text: &[u8], root: &[u8]) -> Result<Self> {
        let mut automaton = Automaton::new(parser::parse(text, root, None)?);
        let state = automaton.start()?;
        ensure!(state != DEAD, "grammar is left-recursive: its root only calls itself");
        Ok(Self { automaton, state })
    }

    /// Appends a character. After an error the text counts as failed.
    pub fn accept(&mut self, code: u32) -> Result<()> {
        let before = std::mem::replace(&mut self.state, DEAD);
        if before != DEAD {
            self.automaton.begin_request();
            self.state = self.automaton.step(before, code)?;
        }
        Ok(())
    }

    /// Whether no sentence starts with the text so far.
    pub fn has_failed(&self) -> bool {
        self.state == DEAD
    }

    pub fn is_complete(&self) -> bool {
        self.automaton.is_complete(self.state)
    }
}
