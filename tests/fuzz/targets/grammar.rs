//! GBNF and trigger patterns. The input is a grammar, a pattern, and choices of tokens, with a NUL between them.

use std::sync::{Arc, LazyLock};

use hearth_text::grammar::{Matcher, Triggers};
use hearth_text::sampler::{self, Candidates};
use hearth_text::{Token, Vocab};

use crate::vocabularies;

const STEPS: usize = 24;

static VOCAB: LazyLock<Arc<Vocab>> =
    LazyLock::new(|| Arc::new(Vocab::from_metadata(&vocabularies::sentencepiece()).unwrap()));

const GRAMMARS: [&str; 6] = [
    r#"root ::= ("a"*)* "b"+ | "é" [^\x00-\x1f歪]{2,5} ."#,
    "root ::= value\nvalue ::= \"[\" (value (\",\" value)*)? \"]\" | \"{\\\"\" [a-z]* \"\\\":\" value \"}\" | [0-9]+",
    "# a comment\nroot ::= (\n  x x |\n  \"\\u6b6a\\U0001F384\\n\"\n)?\nx ::= \"ab\"{3} | [-a\\]]{1,} x",
    "root ::= <[260]> !<[261]>* <tool> any\nany ::= .*",
    "root ::= a a a\na ::= b b b | \"\"\nb ::= \"a\"? \"a\"?",
    r#"root ::= "ab" root "Z" | "ab" root | """#,
];
const PATTERNS: [&str; 3] = ["ab", r"[\s\S]*?(ab|Z+)(?:\d{2,}|[^a])?$", r"^(?=a)(a)\1\b(?!b)"];

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(grammar, pattern)| format!("{grammar}\0{pattern}\0ababZZ12 abab").into_bytes();
    GRAMMARS.into_iter().zip(PATTERNS.into_iter().cycle()).map(seed).collect()
}

pub fn run(input: &[u8]) -> bool {
    let mut parts = input.splitn(3, |&byte| byte == 0);
    let [text, pattern, choices] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let choices = &choices[..choices.len().min(STEPS)];
    let Ok(matcher) = Matcher::new(VOCAB.clone(), text, b"root") else { return false };
    // An error is the limit on work, which is an allowed answer.
    drop(walk(matcher, choices));
    if let Ok(triggers) = Triggers::new(&[1], &[pattern]) {
        let mut lazy = sampler::grammar(VOCAB.clone(), text, b"root", Some(triggers)).unwrap();
        let (logits, mut buffer) = (vec![0.0; VOCAB.len()], Vec::new());
        let fed = choices.iter().try_for_each(|&byte| lazy.accept(3 + Token::from(byte)));
        drop(fed.and_then(|()| lazy.fork().apply(&mut Candidates::from_logits(&logits, &mut buffer)?)));
    }
    true
}

/// Follows allowed tokens. The mask and the check of single tokens, which are separate code, must agree.
fn walk(mut matcher: Matcher, choices: &[u8]) -> hearth_base::Result<()> {
    for &choice in choices {
        let mask = matcher.allowed()?;
        let allowed: Vec<_> = (0..VOCAB.len() as Token).filter(|&token| mask.contains(token)).collect();
        let Some(&next) = allowed.iter().rev().cycle().nth(choice.into()) else { break };
        for token in [next, Token::from(choice), VOCAB.len() as Token - 1 - Token::from(choice % 32)] {
            assert_eq!(matcher.allows(token)?, mask.contains(token), "token {token}");
        }
        matcher.accept(next)?;
    }
    Ok(())
}
