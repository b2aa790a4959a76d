//! GBNF grammars: which tokens may come next.
//!
//! Text is parsed (`scanner`, `parser`) into a flat `program`, which `analysis` checks and orders.
//! An `automaton` turns the program into a deterministic machine, one state at a time and only
//! where a text leads. A [`Matcher`] walks the vocabulary's prefix tree through that machine and
//! remembers the allowed tokens of each state. Nothing here recurses on the grammar or the text.
//!
//! A lazy grammar first waits for a `trigger`: a token, or a `pattern`, which a `sieve` says when to search for.

mod alphabet;
mod analysis;
mod automaton;
mod items;
mod matcher;
mod parser;
mod pattern;
mod program;
mod recognizer;
mod scanner;
mod sieve;
#[cfg(test)]
mod tests;
mod token_filter;
mod trigger;
mod utf8;

pub use matcher::Matcher;
pub use recognizer::Recognizer;
pub(crate) use trigger::TriggerWatch;
pub use trigger::Triggers;
