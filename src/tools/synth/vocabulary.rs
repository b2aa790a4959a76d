//! The model's tokenizer.

use super::Options;
use hearth_base::gguf::{Array, Gguf, Metadata};
use hearth_base::sys::Mapping;
use hearth_base::{During, Result, ensure, err};
use std::path::Path;

const TOKENS: &str = "tokenizer.ggml.tokens";

/// The tokenizer's keys and its number of tokens.
pub fn metadata(options: &Options) -> Result<(Metadata, usize)> {
    match &options.vocab_file {
        Some(path) => from_file(path),
        None => Ok((built_in(options.vocab_size)?, options.vocab_size)),
    }
}

fn from_file(path: &Path) -> Result<(Metadata, usize)> {
    let mut metadata = Gguf::parse_header(&Mapping::open(path)?).during(|| path.display())?.metadata;
    metadata.retain(|key| key.starts_with("tokenizer.ggml."));
    let size = metadata.array(TOKENS)?.map(Array::len).filter(|&size| size > 0);
    Ok((metadata, size.ok_or_else(|| err!("{} has no vocabulary", path.display()))?))
}

/// A SentencePiece vocabulary that covers any text: three special tokens, every byte, printable ASCII, and then
/// strings of letters, shortest first.
fn built_in(size: usize) -> Result<Metadata> {
    const NORMAL: i32 = 1;
    const UNKNOWN: i32 = 2;
    const CONTROL: i32 = 3;
    const BYTE: i32 = 6;
    let special = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)].map(|(text, kind)| (text.to_owned(), kind));
    let mut tokens = Vec::from(special);
    tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), BYTE)));
    tokens.extend(('!'..='~').chain(['▁']).map(|character| (character.to_string(), NORMAL)));
    let sizes = tokens.len()..=1 << 20;
    ensure!(sizes.contains(&size), "vocab-size must be from {} to {}, not {size}", sizes.start(), sizes.end());
    let words = (1..).flat_map(|number| [format!("▁{}", letters(number)), letters(number + 26)]);
    tokens.extend(words.map(|word| (word, NORMAL)).take(size - sizes.start()));

    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set(TOKENS, Array::of_strings(tokens.iter().map(|token| &token.0)));
    metadata.set("tokenizer.ggml.scores", (0..size).map(|id| -(id as f32)).collect::<Array>());
    metadata.set("tokenizer.ggml.token_type", tokens.iter().map(|token| token.1).collect::<Array>());
    for (name, id) in [("unknown", 0u32), ("bos", 1), ("eos", 2)] {
        metadata.set(&format!("tokenizer.ggml.{name}_token_id"), id);
    }
    Ok(metadata)
}

/// Counts from 1 as spreadsheet columns do: a to z, then aa.
fn letters(mut number: usize) -> String {
    let mut word = String::new();
    while number > 0 {
        word.insert(0, char::from(b'a' + ((number - 1) % 26) as u8));
        number = (number - 1) / 26;
    }
    word
}
