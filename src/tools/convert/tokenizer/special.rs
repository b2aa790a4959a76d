//! Added and special tokens, which a checkpoint scatters over five files.

use hearth_base::{Result, err};
use serde_json::Value as Json;

use super::json::{entries, steps};
use super::{Algorithm, Files, Kind, Token, Vocabulary};
use crate::convert::config::whole_number;

/// Each role's name in a checkpoint and in GGUF, then its usual spelling in SentencePiece and BERT.
const ROLES: [(&str, &str, &str, &str); 6] = [
    ("bos", "bos", "<s>", "[CLS]"),
    ("eos", "eos", "</s>", "[SEP]"),
    ("unk", "unknown", "<unk>", "[UNK]"),
    ("pad", "padding", "<pad>", "[PAD]"),
    ("sep", "seperator", "", "[SEP]"),
    ("mask", "mask", "", "[MASK]"),
];

/// Lays the added tokens over the vocabulary; the newer files have the last word.
pub(super) fn add_tokens(vocabulary: &mut Vocabulary, files: &Files) -> Result<()> {
    let mut added: Vec<(usize, &str, bool)> = Vec::new();
    if !files.added_tokens.is_null() {
        added.extend(entries(&files.added_tokens)?.into_iter().map(|(id, text)| (id, text, false)));
    }
    let decoder = files.settings["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed = files.tokenizer["added_tokens"].as_array().into_iter().flatten();
    let decoder = decoder.map(|(id, token)| (id.parse::<u64>().ok(), token));
    for (id, token) in decoder.chain(listed.map(|token| (token["id"].as_u64(), token))) {
        let (id, text) =
            id.zip(token["content"].as_str()).ok_or_else(|| err!("the added token {token} is incomplete"))?;
        added.push((id as usize, text, token["special"] == true));
    }
    for (id, text, special) in added {
        if vocabulary.tokens.get(&id).is_some_and(|token| token.kind == Kind::Unknown) {
            continue;
        }
        // Chat markers are often not flagged, yet they must not be printed as text.
        let token = if special || (text.starts_with("<|") && text.ends_with("|>")) {
            Token::new(text, Kind::Control)
        } else {
            Token::new(&text.replace('\u{2581}', " "), Kind::UserDefined)
        };
        vocabulary.tokens.insert(id, token);
    }
    Ok(())
}

/// Finds the token for each role, and whether texts begin and end with one.
pub(super) fn assign_roles(vocabulary: &mut Vocabulary, files: &Files, config: &Json) {
    let frame = frame(&files.tokenizer);
    for (role, gguf_role, sentencepiece, bert) in ROLES {
        let find = |text: &str| vocabulary.tokens.iter().find(|(_, token)| token.text == text).map(|(id, _)| *id);
        let named = |file: &Json| {
            let token = &file[format!("{role}_token")];
            token.as_str().or(token["content"].as_str()).and_then(find)
        };
        let framing = match role {
            "bos" => frame.and_then(|frame| frame.0),
            "eos" => frame.and_then(|frame| frame.1),
            _ => None,
        };
        let numbered = &config[format!("{role}_token_id")];
        let numbered = whole_number(numbered).or(whole_number(&numbered[0])).map(|id| id as usize);
        let usual = match vocabulary.algorithm {
            Algorithm::Bpe => None,
            Algorithm::WordPiece => find(bert),
            Algorithm::Spm | Algorithm::Unigram => find(sentencepiece),
        };
        let id =
            framing.and_then(find).or(named(&files.settings)).or(named(&files.special_tokens)).or(numbered).or(usual);
        if let Some((id, token)) = id.and_then(|id| Some((id, vocabulary.tokens.get_mut(&id)?))) {
            vocabulary.roles.insert(gguf_role, id);
            // Without a list of added tokens, having a role is what marks a token as special.
            if token.kind == Kind::Normal && token.text.starts_with('<') && token.text.ends_with('>') {
                token.kind = Kind::Control;
            }
        }
    }

    let usual = match vocabulary.algorithm {
        Algorithm::Bpe => (false, false),
        Algorithm::Spm => (true, false),
        Algorithm::Unigram => (false, true),
        Algorithm::WordPiece => (true, true),
    };
    let (begins, ends) = frame.map_or(usual, |(first, last)| (first.is_some(), last.is_some()));
    for (flag, role, otherwise) in [("add_bos_token", "bos", begins), ("add_eos_token", "eos", ends)] {
        let wanted = files.settings[flag].as_bool().unwrap_or(otherwise);
        vocabulary.flags.insert(flag, wanted && vocabulary.roles.contains_key(role));
    }
}

/// The special tokens that the post-processor puts before and after a text, if it has a template.
fn frame(tokenizer: &Json) -> Option<(Option<&str>, Option<&str>)> {
    let steps = steps(tokenizer, "post_processor");
    let template = steps.into_iter().find_map(|step| step["single"].as_array())?;
    let [first, last] = [template.first()?, template.last()?].map(|piece| piece["SpecialToken"]["id"].as_str());
    Some((first, last))
}
