//! Vocabularies, chat templates, grammars and samplers.

pub mod chat;
pub mod grammar;
pub mod sampler;
#[cfg(test)]
mod test_vocab;
pub mod vocab;

pub use vocab::{Token, Vocab, VocabKind};
