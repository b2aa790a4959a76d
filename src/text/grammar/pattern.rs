//! ECMAScript regular expressions over bytes, run by `fancy_regex`.
//!
//! That engine wants valid UTF-8, and generated text may stop inside a character. So pattern and
//! text both spell each non-ASCII byte as a private-use character, which `\w`, `\s` and `\d`
//! never match.

use hearth_base::{Result, err};

use super::scanner::hex_value;

pub(super) const MAX_PATTERN_BYTES: usize = 64 << 10;
/// The engine recurses on groups, and hosts may call on small stacks.
const MAX_NESTING: usize = 16;
const PRIVATE_USE: u32 = 0xE000;

fn stand_in(byte: u8) -> char {
    match char::from_u32(PRIVATE_USE + u32::from(byte)) {
        Some(private) if !byte.is_ascii() => private,
        _ => byte.into(),
    }
}

/// Bytes to search, one character each.
#[derive(Clone, Default)]
pub(super) struct Haystack(String);

impl Haystack {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.0.extend(bytes.iter().copied().map(stand_in));
    }
}

pub(super) struct Pattern(fancy_regex::Regex);

impl Pattern {
    pub fn new(source: &[u8]) -> Result<Self> {
        let refuse = |problem: &str| {
            let shown = source.escape_ascii().to_string();
            err!("grammar trigger pattern `{shown:.64}`: {problem}")
        };
        if source.len() > MAX_PATTERN_BYTES {
            return Err(refuse(&format!("longer than {MAX_PATTERN_BYTES} bytes")));
        }
        let mut respelled = respell(source).map_err(|problem| refuse(&problem))?;
        // With an anchor at each end, every alternative has to match the whole text.
        if source.starts_with(b"^") && source.ends_with(b"$") {
            respelled = format!("^(?:{respelled})$");
        }
        fancy_regex::Regex::new(&respelled).map(Self).map_err(|error| refuse(&error.to_string()))
    }

    /// The byte offset of the first match's first non-empty group, or else of the match itself.
    pub fn find(&self, text: &Haystack) -> Result<Option<usize>> {
        let failed = |error| err!("grammar trigger pattern: {error}");
        // Asking for groups allocates, so it waits until there is a match.
        if !self.0.is_match(text.0.as_str()).map_err(failed)? {
            return Ok(None);
        }
        let found = self.0.captures(text.0.as_str()).map_err(failed)?.and_then(|groups| {
            let mut inner = groups.iter().skip(1).flatten();
            inner.find(|group| !group.range().is_empty()).or(groups.get(0))
        });
        Ok(found.map(|group| text.0[..group.start()].chars().count()))
    }
}

/// Rewrites the places where the two dialects read the same text differently.
fn respell(mut rest: &[u8]) -> Result<String, String> {
    let mut out = String::new();
    let mut in_class = false;
    let mut depth = 0usize;
    while let Some(&byte) = rest.first() {
        let (used, spelling) = match (rest, in_class) {
            ([b'\\', escaped @ ..], _) => respell_escape(escaped, in_class).ok_or("bad escape")?,
            ([b'[', b']', ..], false) => (2, r"[^\s\S]".into()),
            ([b'[', b'^', b']', ..], false) => (3, r"[\s\S]".into()),
            ([b'.', ..], false) => (1, r"[^\n\r]".into()),
            ([b'[', b':', ..], true) => {
                let end = rest.iter().position(|&byte| byte == b']').ok_or("unfinished class")?;
                (end + 1, String::from_utf8_lossy(&rest[..=end]).into_owned())
            }
            ([b'-', b'-', ..], true) => (2, format!("-{}", literal(b'-'))),
            ([b'[' | b'&' | b'~', ..], true) | ([0x80..=0xFF, ..], _) => (1, literal(byte)),
            _ => {
                match (byte, in_class) {
                    (b'[', _) => in_class = true,
                    (b']', _) => in_class = false,
                    (b'(', false) => depth += 1,
                    (b')', false) => depth = depth.checked_sub(1).ok_or("unmatched `)`")?,
                    _ => {}
                }
                (1, char::from(byte).into())
            }
        };
        if depth > MAX_NESTING {
            return Err(format!("groups nest more than {MAX_NESTING} deep"));
        }
        out.push_str(&spelling);
        rest = &rest[used..];
    }
    Ok(out)
}

/// The length, backslash included, and the new spelling of the escape that `rest` continues.
fn respell_escape(rest: &[u8], in_class: bool) -> Option<(usize, String)> {
    let letter = *rest.first()?;
    Some(match letter {
        b'b' if in_class => (2, literal(0x08)),
        b'0' => (2, literal(0)),
        b'c' => (3, literal(rest.get(1)? % 32)),
        b'x' => (4, literal(hex_value(rest.get(1..3)?)? as u8)),
        b'u' => {
            let encoded = char::from_u32(hex_value(rest.get(1..5)?)?)?.to_string();
            (6, encoded.bytes().map(literal).collect())
        }
        _ if b"bBdDsSwWfnrtv123456789".contains(&letter) => (2, format!("\\{}", char::from(letter))),
        _ => (2, literal(letter)),
    })
}

fn literal(byte: u8) -> String {
    format!("\\x{{{:x}}}", u32::from(stand_in(byte)))
}
