//! A small vocabulary for the tests of grammars and samplers.

use std::sync::Arc;

use hearth_base::gguf::{Array, Metadata};

use crate::{Token, Vocab};

pub const EOS: Token = 2;

/// `<unk>`, `<s>`, `</s>`, the 256 bytes, and then `words`.
pub fn with_words(words: &[&str]) -> Arc<Vocab> {
    let (normal, control, raw_byte) = (1, 3, 6);
    let special = ["<unk>", "<s>", "</s>"].map(|text| (text.to_owned(), control));
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), raw_byte));
    let words = words.iter().map(|&word| (word.to_owned(), normal));
    let (texts, kinds): (Vec<String>, Vec<i32>) = special.into_iter().chain(bytes).chain(words).unzip();
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(texts));
    metadata.set("tokenizer.ggml.token_type", Array::from_iter(kinds));
    Arc::new(Vocab::from_metadata(&metadata).unwrap())
}

pub fn byte(value: u8) -> Token {
    3 + Token::from(value)
}

/// The token of entry `index` in the words given to [`with_words`].
pub fn word(index: Token) -> Token {
    3 + 256 + index
}
