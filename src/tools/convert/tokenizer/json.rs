//! `tokenizer.json`, and the plainer files that came before it.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use hearth_base::{During, Result, bail, err};
use serde_json::Value as Json;

use super::{Algorithm, Kind, Token, Vocabulary, splitters};

/// The steps of one stage of the tokenizer: the stage itself, or the members of its sequence.
pub(super) fn steps<'a>(tokenizer: &'a Json, stage: &str) -> Vec<&'a Json> {
    let (mut steps, mut pending) = (Vec::new(), vec![&tokenizer[stage]]);
    while let Some(step) = pending.pop() {
        match ["normalizers", "pretokenizers", "processors"].iter().find_map(|list| step[list].as_array()) {
            Some(members) => pending.extend(members.iter().rev()),
            None if step.is_object() => steps.push(step),
            None => {}
        }
    }
    steps
}

fn step<'a>(tokenizer: &'a Json, stage: &str, kind: &str) -> Option<&'a Json> {
    steps(tokenizer, stage).into_iter().find(|step| step["type"] == kind)
}

/// Reads `tokenizer.json`. Old files do not name their model's type, so its fields decide.
pub(super) fn read(tokenizer: &Json, pre_tokenizer: Option<&str>) -> Result<Vocabulary> {
    let model = &tokenizer["model"];
    if model["vocab"].is_array() {
        unigram(tokenizer)
    } else if model["merges"].is_array() && model["byte_fallback"] == true {
        spm(tokenizer)
    } else if model["merges"].is_array() {
        let pre = match pre_tokenizer {
            Some(name) => name,
            None => splitters::name(&steps(tokenizer, "pre_tokenizer"))?,
        };
        let mut vocabulary = byte_level(&model["vocab"], merges(model)?, pre)?;
        if step(tokenizer, "normalizer", "NFC").is_some() {
            vocabulary.flags.insert("normalizer.nfc", true);
        }
        Ok(vocabulary)
    } else if model["continuing_subword_prefix"] == "##" {
        let normalizer = step(tokenizer, "normalizer", "BertNormalizer").unwrap_or(&Json::Null);
        let lowercase = normalizer["lowercase"] == true || step(tokenizer, "normalizer", "Lowercase").is_some();
        Ok(word_piece(entries(&model["vocab"])?, lowercase, normalizer["strip_accents"].as_bool()))
    } else {
        bail!("its model is none of BPE, Unigram and WordPiece")
    }
}

/// The ids and texts of a JSON object that maps texts to ids.
pub(super) fn entries(vocab: &Json) -> Result<Vec<(usize, &str)>> {
    let entries = vocab.as_object().ok_or_else(|| err!("the vocabulary is not a JSON object"))?.iter();
    entries
        .map(|(text, id)| Ok((id.as_u64().ok_or_else(|| err!("token {text:?} has no id"))? as usize, text.as_str())))
        .collect()
}

fn merges(model: &Json) -> Result<Vec<(&str, &str)>> {
    let merges = model["merges"].as_array().into_iter().flatten();
    merges
        .map(|merge| {
            let pair = merge.as_str().map_or(merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '));
            pair.ok_or_else(|| err!("the merge {merge} is not a pair"))
        })
        .collect()
}

pub(super) fn byte_level(vocab: &Json, merges: Vec<(&str, &str)>, pre: &str) -> Result<Vocabulary> {
    let mut vocabulary = Vocabulary::new(Algorithm::Bpe);
    vocabulary.pre = pre.to_owned();
    vocabulary.tokens = entries(vocab)?.into_iter().map(|(id, text)| (id, Token::new(text, Kind::Normal))).collect();
    // GGUF separates a pair with a space, so spaces inside it take their byte-level spelling.
    let spell = |part: &str| part.replace(' ', "\u{120}");
    vocabulary.merges = merges.into_iter().map(|(left, right)| spell(left) + " " + &spell(right)).collect();
    Ok(vocabulary)
}

/// SentencePiece's BPE as exported: it has ranked merges where GGUF wants a score for each token.
fn spm(tokenizer: &Json) -> Result<Vocabulary> {
    let model = &tokenizer["model"];
    let mut ranks = HashMap::new();
    for (rank, (left, right)) in merges(model)?.into_iter().enumerate() {
        ranks.entry(format!("{left}{right}")).or_insert(rank);
    }
    let mut vocabulary = Vocabulary::new(Algorithm::Spm);
    for (id, text) in entries(&model["vocab"])? {
        let kind = match text {
            _ if model["unk_token"] == text => Kind::Unknown,
            _ if text.len() == 6 && text.starts_with("<0x") && text.ends_with('>') => Kind::Byte,
            _ => Kind::Normal,
        };
        let score = ranks.get(text).map_or(-1e9, |&rank| -(rank as f32));
        vocabulary.tokens.insert(id, Token { score, ..Token::new(text, kind) });
    }
    vocabulary.flags.insert("add_space_prefix", adds_space(tokenizer));
    Ok(vocabulary)
}

fn unigram(tokenizer: &Json) -> Result<Vocabulary> {
    let model = &tokenizer["model"];
    let mut vocabulary = Vocabulary::new(Algorithm::Unigram);
    for (id, entry) in model["vocab"].as_array().into_iter().flatten().enumerate() {
        let (text, score) = entry[0].as_str().zip(entry[1].as_f64()).ok_or_else(|| err!("token {id} has no score"))?;
        let kind = if model["unk_id"] == id { Kind::Unknown } else { Kind::Normal };
        vocabulary.tokens.insert(id, Token { score: score as f32, ..Token::new(text, kind) });
    }
    if let Some(text) =
        step(tokenizer, "normalizer", "Precompiled").and_then(|step| step["precompiled_charsmap"].as_str())
    {
        vocabulary.charsmap = BASE64_STANDARD.decode(text).during(|| "precompiled_charsmap is not base64")?;
    }
    let squeezes = steps(tokenizer, "normalizer").iter().any(|step| step["pattern"]["Regex"] == " {2,}");
    let splits = step(tokenizer, "pre_tokenizer", "WhitespaceSplit").is_some();
    vocabulary.flags.insert("remove_extra_whitespaces", squeezes || splits);
    vocabulary.flags.insert("add_space_prefix", adds_space(tokenizer));
    Ok(vocabulary)
}

fn adds_space(tokenizer: &Json) -> bool {
    let metaspace = step(tokenizer, "pre_tokenizer", "Metaspace");
    step(tokenizer, "normalizer", "Prepend").is_some()
        || metaspace.is_some_and(|step| step["prepend_scheme"] != "never" && step["add_prefix_space"] != false)
}

pub(super) fn word_piece(entries: Vec<(usize, &str)>, lowercase: bool, strip_accents: Option<bool>) -> Vocabulary {
    let mut vocabulary = Vocabulary::new(Algorithm::WordPiece);
    for (id, text) in entries {
        // WordPiece marks the pieces that continue a word; GGUF marks those that begin one.
        let token = match text.strip_prefix("##").filter(|rest| !rest.is_empty()) {
            Some(rest) => Token::new(rest, Kind::Normal),
            None if ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].contains(&text) => Token::new(text, Kind::Control),
            None => Token::new(&format!("\u{2581}{text}"), Kind::Normal),
        };
        vocabulary.tokens.insert(id, token);
    }
    vocabulary.flags.insert("normalizer.lowercase", lowercase);
    vocabulary.flags.insert("normalizer.strip_accents", strip_accents.unwrap_or(lowercase));
    vocabulary
}
