//! BERT's WordPiece: split into words, then take the longest token again and again.

use hearth_base::Result;

use super::table::TokenTable;
use super::trie::Trie;
use super::unicode::{self, Category, Char, REPLACEMENT, SPACE_MARK};
use super::{Token, buffer, required};

/// The ideographs that BERT treats as words of their own. The gap before U+2B920 is a slip in
/// `tokenizers` that the trained models share.
const IDEOGRAPHS: &[(u32, u32)] = &[
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2B81F),
    (0x2B920, 0x2CEAF),
    (0x2F800, 0x2FA1F),
];

pub(super) struct WordPiece {
    tokens: Trie,
    unknown: Option<Token>,
    lowercase: bool,
    strip_accents: bool,
}

impl WordPiece {
    pub fn new(table: &TokenTable, unknown: Option<Token>, lowercase: bool, strip_accents: bool) -> Result<Self> {
        let tokens = Trie::new(table.texts.iter().zip(0..))?;
        Ok(Self { tokens, unknown, lowercase, strip_accents })
    }

    pub fn encode(&self, text: &[u8], out: &mut Vec<Token>) -> Result<()> {
        // GGUF marks the first piece of a word, where BERT marks the others with `##`.
        let mut word = SPACE_MARK.to_vec();
        for mut c in unicode::chars(text) {
            if self.strip_accents {
                c = c.to_base();
            }
            match c.category {
                Category::Whitespace => self.finish_word(&mut word, out)?,
                Category::Control => {}
                Category::Mark if self.strip_accents => {}
                _ if c.is(REPLACEMENT) => {}
                _ if stands_alone(c) => {
                    self.finish_word(&mut word, out)?;
                    c.write(&mut word)?;
                    self.finish_word(&mut word, out)?;
                }
                _ if self.lowercase => c.to_lowercase().write(&mut word)?,
                _ => c.write(&mut word)?,
            }
        }
        self.finish_word(&mut word, out)
    }

    /// Encodes and empties `word`. One piece without a token makes the whole word unknown.
    fn finish_word(&self, word: &mut Vec<u8>, out: &mut Vec<Token>) -> Result<()> {
        if word.len() == SPACE_MARK.len() {
            return Ok(());
        }
        let before = out.len();
        let mut rest = word.as_slice();
        while let Some((len, token)) = self.tokens.prefixes(rest).last() {
            buffer::push(out, token)?;
            rest = &rest[len..];
        }
        if !rest.is_empty() {
            out.truncate(before);
            buffer::push(out, required(self.unknown, "unknown")?)?;
        }
        word.truncate(SPACE_MARK.len());
        Ok(())
    }
}

fn stands_alone(c: Char) -> bool {
    match c.category {
        Category::Punctuation => true,
        category if c.code < 0x80 => category == Category::Symbol,
        _ => c.within(IDEOGRAPHS),
    }
}
