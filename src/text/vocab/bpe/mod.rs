//! Byte-pair encoding with ranked merges: rewrite the text, split it into words, merge each word.

pub(super) mod alphabet;
mod classes;
pub(super) mod families;
mod merges;
mod patterns;
mod ranks;
mod split;

use std::borrow::Cow;
use std::ops::Range;

use ahash::AHashMap;
use hearth_base::{During, Result};

use self::families::{Family, Quirk};
use self::merges::Merges;
use self::ranks::Ranks;
use super::pieces::Spelling;
use super::table::{Strings, TokenTable};
use super::unicode::{self, Category, SPACE_MARK};
use super::{Token, buffer, required};

/// How many distinct words one call remembers.
const REMEMBERED_WORDS: usize = 1 << 16;

/// What the file says beyond its family.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub unknown: Option<Token>,
    /// The input starts with a space mark, whether or not the text does.
    pub mark_first_word: bool,
    /// The `whitespace` model: whitespace separates words and yields no tokens.
    pub drop_whitespace: bool,
    /// Only with `drop_whitespace`.
    pub lowercase: bool,
}

enum Model {
    Bytes(Box<Merges>),
    Characters(Ranks),
}

pub(super) struct Bpe {
    family: &'static Family,
    options: Options,
    model: Model,
    /// The token for each byte of a character that has none; without one the byte is dropped.
    byte_tokens: Vec<Option<Token>>,
}

impl Bpe {
    pub fn new(table: &TokenTable, family: &'static Family, merges: Strings, options: Options) -> Result<Self> {
        let byte_token = |byte| {
            if family.has(Quirk::RawUtf8) { table.find_byte(byte) } else { table.find(&[byte]) }
        };
        let byte_tokens = (0..=u8::MAX).map(byte_token).collect();
        let model = if family.has(Quirk::RawUtf8) {
            Model::Characters(Ranks::new(merges)?)
        } else {
            Model::Bytes(Box::new(Merges::new(merges)))
        };
        Ok(Self { family, options, model, byte_tokens })
    }

    pub fn spelling(&self) -> Spelling {
        if self.family.has(Quirk::SpaceMarks) {
            Spelling::SpaceMarks
        } else if self.family.has(Quirk::PlainLowercase) {
            Spelling::Verbatim
        } else {
            Spelling::ByteLevel
        }
    }

    /// `starts_input` says that no special token came before `text`.
    pub fn encode(&self, table: &TokenTable, text: &[u8], starts_input: bool, out: &mut Vec<Token>) -> Result<()> {
        let text = self.rewrite(text, starts_input)?;
        if !self.options.drop_whitespace {
            return self.encode_words(table, &text, out);
        }
        let mut word = Vec::new();
        for c in unicode::chars(&text) {
            if c.category == Category::Whitespace {
                self.encode_words(table, &word, out)?;
                word.clear();
            } else if self.options.lowercase {
                c.to_lowercase().write(&mut word)?;
            } else {
                c.write(&mut word)?;
            }
        }
        self.encode_words(table, &word, out)
    }

    /// The family's normalization. The result holds only well-formed characters.
    fn rewrite<'a>(&self, text: &'a [u8], starts_input: bool) -> Result<Cow<'a, [u8]>> {
        let mut text = Cow::Borrowed(text);
        if self.family.has(Quirk::SpaceMarks) {
            text = buffer::replaced(&text, b" ", SPACE_MARK)?.into();
        }
        if self.options.mark_first_word && starts_input && !text.starts_with(SPACE_MARK) {
            let mut marked = SPACE_MARK.to_vec();
            buffer::append(&mut marked, &text)?;
            text = marked.into();
        }
        if self.family.has(Quirk::EscapedBrackets) {
            text = buffer::replaced(&text, "[\u{200C}".as_bytes(), b"[")?.into();
            text = buffer::replaced(&text, "<\u{200C}".as_bytes(), b"<")?.into();
        }
        if self.family.has(Quirk::PlainLowercase) {
            text = lowercase_with_single_spaces(&text)?.into();
        }
        if str::from_utf8(&text).is_err() {
            let mut repaired = buffer::with_capacity(text.len())?;
            unicode::chars(&text).try_for_each(|c| c.write(&mut repaired))?;
            text = repaired.into();
        }
        Ok(text)
    }

    fn encode_words(&self, table: &TokenTable, text: &[u8], out: &mut Vec<Token>) -> Result<()> {
        // Where in `out` the tokens of each word already stand: most words of a long text repeat.
        let mut seen: AHashMap<&[u8], Range<usize>> = AHashMap::new();
        let mut scratch = Vec::new();
        for word in split::words(text, self.family.stages)? {
            if let Some(tokens) = seen.get(word) {
                out.try_reserve(tokens.len())?;
                out.extend_from_within(tokens.clone());
                continue;
            }
            let start = out.len();
            self.encode_word(table, word, &mut scratch, out)?;
            if seen.len() < REMEMBERED_WORDS {
                seen.insert(word, start..out.len());
            }
        }
        Ok(())
    }

    fn encode_word(&self, table: &TokenTable, word: &[u8], scratch: &mut Vec<u8>, out: &mut Vec<Token>) -> Result<()> {
        let spelled = if self.family.has(Quirk::RawUtf8) {
            word
        } else {
            scratch.clear();
            scratch.try_reserve(2 * word.len())?;
            for &byte in word {
                scratch.extend_from_slice(alphabet::char_of(byte).encode_utf8(&mut [0; 4]).as_bytes());
            }
            scratch.as_slice()
        };
        let newlines = word.iter().all(|&byte| byte == b'\n');
        let try_whole = self.family.has(Quirk::WholeWords) || (newlines && self.family.has(Quirk::WholeNewlines));
        if try_whole && let Some(token) = table.find(spelled) {
            buffer::push(out, token)
        } else if self.family.has(Quirk::Metaspace) && !newlines {
            self.merge_marked_words(table, spelled, out)
        } else {
            self.merge(table, spelled, out)
        }
    }

    /// Merges a line whose every space mark starts a word, and which is given one at its start.
    fn merge_marked_words(&self, table: &TokenTable, line: &[u8], out: &mut Vec<Token>) -> Result<()> {
        let mut word = SPACE_MARK.to_vec();
        let mut rest = line.strip_prefix(SPACE_MARK).unwrap_or(line);
        loop {
            let mark = rest.windows(SPACE_MARK.len()).position(|part| part == SPACE_MARK);
            word.truncate(SPACE_MARK.len());
            buffer::append(&mut word, &rest[..mark.unwrap_or(rest.len())])?;
            self.merge(table, &word, out)?;
            match mark {
                Some(at) => rest = &rest[at + SPACE_MARK.len()..],
                None => return Ok(()),
            }
        }
    }

    fn merge(&self, table: &TokenTable, word: &[u8], out: &mut Vec<Token>) -> Result<()> {
        let merges = match &self.model {
            Model::Characters(ranks) => return ranks.apply(word, |symbol| self.spell_out(table, symbol, out)),
            Model::Bytes(merges) => merges,
        };
        let merge_stretch = |stretch: &str, out: &mut Vec<Token>| match stretch.chars().take(2).count() {
            0 => Ok(()),
            1 => self.spell_out(table, stretch.as_bytes(), out),
            _ => merges.apply(table, stretch, out),
        };
        // `tokenizers` would drop a byte that has no token and then join its neighbours, so it is
        // given only the stretches between such bytes.
        let word = str::from_utf8(word).during(|| "a word in the byte alphabet")?;
        let mut start = 0;
        for (at, unknown) in word.match_indices(|c: char| table.find(c.encode_utf8(&mut [0; 4]).as_bytes()).is_none()) {
            merge_stretch(&word[start..at], out)?;
            self.spell_out(table, unknown.as_bytes(), out)?;
            start = at + unknown.len();
        }
        merge_stretch(&word[start..], out)
    }

    /// Appends one symbol that merges no further.
    fn spell_out(&self, table: &TokenTable, symbol: &[u8], out: &mut Vec<Token>) -> Result<()> {
        if let Some(token) = table.find(symbol) {
            buffer::push(out, token)
        } else if self.family.has(Quirk::PlainLowercase) {
            buffer::push(out, required(self.options.unknown, "unknown")?)
        } else {
            let mut tokens = symbol.iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)]);
            tokens.try_for_each(|token| buffer::push(out, token))
        }
    }
}

fn lowercase_with_single_spaces(text: &[u8]) -> Result<Vec<u8>> {
    let mut out = buffer::with_capacity(text.len())?;
    for c in unicode::chars(text) {
        if c.category == Category::Whitespace {
            if out.last() != Some(&b' ') {
                buffer::push(&mut out, b' ')?;
            }
        } else if c.is('İ') {
            // The one character whose full lowercase form is longer than its simple one.
            buffer::append(&mut out, "i\u{307}".as_bytes())?;
        } else {
            c.to_lowercase().write(&mut out)?;
        }
    }
    Ok(out)
}
