//! Vocabularies, chat templates, grammars and samplers.

pub mod chat;
pub mod sampler;
pub mod vocab;

pub use vocab::{Token, Vocab, VocabKind};
