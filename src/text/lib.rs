//! Vocabularies, chat templates, grammars and samplers.
