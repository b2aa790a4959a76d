//! A small vocabulary for each tokenizer, as the keys of a file.

use hearth_base::gguf::{Array, Metadata};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

fn keys(model: &str, groups: &[(i32, Vec<String>)]) -> Metadata {
    let tokens = || groups.iter().flat_map(|(kind, texts)| texts.iter().map(move |text| (*kind, text)));
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", model);
    metadata.set("tokenizer.ggml.tokens", Array::of_strings(tokens().map(|(_, text)| text)));
    metadata.set("tokenizer.ggml.token_type", tokens().map(|(kind, _)| kind).collect::<Array>());
    metadata.set("tokenizer.ggml.scores", tokens().map(|(_, text)| -1.0 / text.len() as f32).collect::<Array>());
    metadata
}

fn words(kind: i32, between_bars: &str) -> (i32, Vec<String>) {
    (kind, between_bars.split('|').map(String::from).collect())
}

fn bytes() -> (i32, Vec<String>) {
    (BYTE, (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect())
}

pub fn absent() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "no_vocab");
    metadata
}

pub fn sentencepiece() -> Metadata {
    let normal = words(NORMAL, "▁|▁▁|a|b|ab|▁a|abab|Z|ZZ|é|12|{\"|\":|[[|]]");
    keys("llama", &[words(CONTROL, "<unk>|<s>|</s>"), bytes(), normal, words(USER_DEFINED, "\n\n|<tool>")])
}

/// Byte-level BPE, in which bytes that do not print are spelled by the letters from U+0100 on.
pub fn bpe(pre_tokenizer: &str) -> Metadata {
    let printed = (0x21..=0x7e).chain(0xa1..=0xac).chain(0xae..=0xff);
    let letters = printed.chain(0x100..0x144).filter_map(char::from_u32).map(String::from).collect();
    let merged = words(NORMAL, "ab|ĠĠ|11|abZ|ZZ|ZZZZ|ĊĊ|▁");
    let mut metadata =
        keys("gpt2", &[(NORMAL, letters), merged, bytes(), words(CONTROL, "<eos>"), words(USER_DEFINED, "<tool>")]);
    metadata.set("tokenizer.ggml.pre", pre_tokenizer);
    metadata.set("tokenizer.ggml.merges", Array::of_strings(["a b", "Ġ Ġ", "1 1", "ab Z", "Z Z", "ZZ ZZ", "Ċ Ċ"]));
    metadata.set("tokenizer.ggml.unknown_token_id", 0u32);
    metadata.set("tokenizer.ggml.clean_spaces", false);
    metadata
}

pub fn wordpiece() -> Metadata {
    let normal = words(NORMAL, "▁hello|▁world|▁a|b|ab|▁z|z|▁e|▁.|▁歪");
    let mut metadata = keys("bert", &[words(CONTROL, "[UNK]|[CLS]|[SEP]|[MASK]"), normal]);
    for (role, id) in [("unknown", 0u32), ("bos", 1), ("seperator", 2), ("mask", 3)] {
        metadata.set(&format!("tokenizer.ggml.{role}_token_id"), id);
    }
    metadata
}

pub fn unigram() -> Metadata {
    let normal = words(NORMAL, "▁|a|b|ab|▁a|Z|ZZ|é");
    let mut metadata = keys("t5", &[words(CONTROL, "<pad>|</s>|<unk>"), normal, words(USER_DEFINED, "<tool>")]);
    // A double-array trie with the one rule `A` to `ab`: the root, the node that `A` reaches, and its leaf.
    let mut trie = [0u32; 256];
    (trie[0x41], trie[0x40]) = (1 << 10 | 1 << 8 | 0x41, 1 << 31);
    let rules = [size_of_val(&trie) as u32].into_iter().chain(trie).flat_map(u32::to_le_bytes).chain(*b"ab\0");
    metadata.set("tokenizer.ggml.precompiled_charsmap", rules.collect::<Array>());
    metadata.set("tokenizer.ggml.add_space_prefix", true);
    metadata.set("tokenizer.ggml.remove_extra_whitespaces", true);
    metadata.set("tokenizer.ggml.normalizer.nfc", true);
    metadata
}

/// One for each tokenizer and pre-tokenizer, with its name.
pub fn all() -> Vec<(&'static str, Metadata)> {
    let others = [("spm", sentencepiece()), ("wordpiece", wordpiece()), ("unigram", unigram())];
    others.into_iter().chain(hearth_text::vocab::pre_tokenizer_names().map(|name| (name, bpe(name)))).collect()
}
