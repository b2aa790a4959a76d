//! Vocabularies, tokenizers and chat templates.
//!
//! The first byte picks a vocabulary and the rest is text; or the rest is a file's keys, and its own bytes are the text.

use std::sync::LazyLock;

use hearth_base::gguf::Gguf;
use hearth_text::chat::{self, Message};
use hearth_text::{Token, Vocab, VocabKind};

use crate::{models, vocabularies};

const FILE: u8 = 0xc0;
const TEXT: &str = "Aab's  Z1111 é\u{301}\r\n\n歪🎄<tool> [MASK]. hello";

static VOCABULARIES: LazyLock<Vec<(&str, Vocab)>> = LazyLock::new(|| {
    vocabularies::all().into_iter().map(|(name, keys)| (name, Vocab::from_metadata(&keys).unwrap())).collect()
});

pub fn seeds() -> Vec<Vec<u8>> {
    assert!(VOCABULARIES.len() <= FILE.into());
    let texts = (0..VOCABULARIES.len() as u8).map(|index| [&[index], TEXT.as_bytes()].concat());
    let files =
        vocabularies::all().into_iter().take(4).map(|(_, keys)| [vec![FILE], models::keys_alone(keys)].concat());
    texts.chain(files).collect()
}

pub fn run(input: &[u8]) -> bool {
    let [kind, rest @ ..] = input else { return false };
    if *kind >= FILE {
        let vocab = Gguf::parse_header(rest).and_then(|gguf| Vocab::from_metadata(&gguf.metadata));
        let texts = [TEXT.as_bytes(), &rest[..rest.len().min(400)]];
        return vocab.is_ok_and(|vocab| texts.iter().all(|text| there_and_back(&vocab, text, true).is_some()));
    }
    format_chat(*kind, rest);
    let (name, vocab) = &VOCABULARIES[usize::from(*kind) % VOCABULARIES.len()];
    there_and_back(vocab, rest, true).unwrap();
    let back = there_and_back(vocab, rest, false).unwrap();
    // Beyond ASCII, several families read a letter as the stand-in for a byte. Two rewrite the text by design.
    if rest.is_ascii()
        && matches!(vocab.kind(), VocabKind::Spm | VocabKind::Bpe)
        && !["soprano", "mmbert"].contains(name)
    {
        let special = rest.windows(6).any(|word| word == b"<tool>") || rest.windows(2).any(|word| word == b"\n\n");
        assert!(special || back == rest, "{name}: {}", back.escape_ascii());
    }
    true
}

fn there_and_back(vocab: &Vocab, text: &[u8], special: bool) -> Option<Vec<u8>> {
    let tokens = vocab.tokenize(text, special, special).ok()?;
    assert!(tokens.iter().all(|&token| (0..vocab.len() as Token).contains(&token)), "{tokens:?}");
    vocab.detokenize(&tokens, special, special).ok()
}

/// The text as a template's source, and its lines as the turns of a built-in template.
fn format_chat(choice: u8, text: &[u8]) {
    let roles = ["system", "user", "assistant", "tool", ""].map(str::as_bytes);
    let turns = text.split(|&byte| byte == b'\n');
    let messages: Vec<_> = turns.map(|content| Message { role: roles[content.len() % roles.len()], content }).collect();
    let builtin = chat::builtin_names().nth(usize::from(choice) % chat::builtin_names().len()).unwrap();
    for template in [builtin.to_bytes(), text] {
        drop(chat::apply(template, &messages, text.len().is_multiple_of(2)));
    }
}
