//! Naming a byte-level BPE tokenizer's pre-tokenizer. GGUF stores a name where the checkpoint
//! stores the steps, so the steps are summarised and looked up.

use hearth_base::{Result, err};
use serde_json::Value as Json;

const KNOWN: &[(&str, &[&str])] = &[
    ("gpt-2", &["words"]),
    ("smollm", &["each digit", "words"]),
    ("falcon", &["punctuation", "words", "digits", "[0-9][0-9][0-9]"]),
    (
        "llama-bpe",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "qwen2",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "tekken",
        &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
];

/// GGUF's name for these steps. A guess would tokenize wrongly in silence, so there is none.
pub(super) fn name(steps: &[&Json]) -> Result<&'static str> {
    let summary: Vec<&str> = steps.iter().filter_map(|step| summarise(step)).collect();
    let known = KNOWN.iter().find(|(_, steps)| *steps == summary);
    known.map(|(name, _)| *name).ok_or_else(|| {
        err!("unknown pre-tokenizer [{}]; give its llama.cpp name with --pre-tokenizer", summary.join(", "))
    })
}

fn summarise(step: &Json) -> Option<&str> {
    Some(match step["type"].as_str().unwrap_or("untyped") {
        "ByteLevel" if step["add_prefix_space"] == true => "prefix space",
        "ByteLevel" if step["use_regex"] == false => return None,
        "ByteLevel" => "words",
        "Digits" if step["individual_digits"] == true => "each digit",
        "Digits" => "digits",
        "Punctuation" if step["behavior"] == "Contiguous" => "punctuation",
        "Split" => step["pattern"]["Regex"].as_str().unwrap_or("literal split"),
        other => other,
    })
}
