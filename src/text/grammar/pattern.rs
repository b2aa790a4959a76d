//! ECMAScript regular expressions over bytes, run by `fancy_regex`.
//!
//! That engine wants valid UTF-8, and generated text may stop inside a character. So pattern and
//! text both spell each non-ASCII byte as a private-use character, which `\w`, `\s` and `\d`
//! never match.

use hearth_base::sys::ensure_room;
use hearth_base::{Result, err};

use super::scanner::hex_value;
use super::sieve::Sieve;

/// The most elements in all of a sampler's patterns, with counted repeats written out. The engine limits neither its
/// compiling nor its counting.
pub(super) const MAX_ELEMENTS: usize = 64 << 10;
/// What the engine may allocate for one element. Each look-around is a machine of its own.
const ELEMENT_BYTES: usize = 4 << 10;
/// The engine recurses on groups, and hosts may call on small stacks.
const MAX_NESTING: usize = 16;
const GROUP_KINDS: [&str; 5] = ["(?:", "(?=", "(?!", "(?<=", "(?<!"];
const PRIVATE_USE: u32 = 0xE000;

fn stand_in(byte: u8) -> char {
    match char::from_u32(PRIVATE_USE + u32::from(byte)) {
        Some(private) if !byte.is_ascii() => private,
        _ => byte.into(),
    }
}

/// Bytes to search, one character each.
#[derive(Clone, Debug, Default)]
pub(super) struct Haystack(String);

impl Haystack {
    /// Returns `bytes` as they are spelled here.
    pub fn extend(&mut self, bytes: &[u8]) -> Result<&str> {
        let start = self.0.len();
        self.0.try_reserve(3 * bytes.len())?;
        self.0.extend(bytes.iter().copied().map(stand_in));
        Ok(&self.0[start..])
    }

    /// Takes back the last `count` bytes.
    pub fn retract(&mut self, count: usize) {
        (0..count).for_each(|_| _ = self.0.pop());
    }
}

/// All of a sampler's patterns.
pub(super) struct Patterns {
    list: Vec<Pattern>,
    sieve: Sieve,
}

impl Patterns {
    pub fn new(sources: &[&[u8]]) -> Result<Self> {
        let mut left = MAX_ELEMENTS;
        let list: Vec<_> = sources.iter().map(|source| Pattern::new(source, &mut left)).collect::<Result<_>>()?;
        // Even empty patterns, or none, take some.
        let room = ELEMENT_BYTES * (MAX_ELEMENTS - left + list.len() + 1);
        ensure_room(room)?;
        Ok(Self { sieve: Sieve::new(list.iter().map(|pattern| pattern.0.as_str()), room)?, list })
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// A sieve that has read nothing.
    pub fn sieve(&self) -> Sieve {
        self.sieve.clone()
    }

    /// Where the first pattern that matches does so. One whose search gives up does not silence the others.
    pub fn find(&self, text: &Haystack) -> Result<Option<usize>> {
        let mut outcome = Ok(None);
        for pattern in &self.list {
            match pattern.find(text) {
                Ok(None) => {}
                Ok(start) => return Ok(start),
                failure => outcome = failure,
            }
        }
        outcome
    }
}

struct Pattern(fancy_regex::Regex);

impl Pattern {
    /// Takes its elements from those `left`.
    fn new(source: &[u8], left: &mut usize) -> Result<Self> {
        let refuse = |problem: &str| {
            let shown = source[..source.len().min(64)].escape_ascii().to_string();
            err!("grammar trigger pattern `{shown:.64}`: {problem}")
        };
        let (mut respelled, elements) = respell(source, *left).map_err(|problem| refuse(&problem))?;
        *left -= elements;
        ensure_room(ELEMENT_BYTES * elements)?;
        // With an anchor at each end, every alternative has to match the whole text.
        if source.starts_with(b"^") && source.ends_with(b"$") {
            respelled = format!("^(?:{respelled})$");
        }
        fancy_regex::Regex::new(&respelled).map(Self).map_err(|error| refuse(&error.to_string()))
    }

    /// The byte offset of the first match's first non-empty group, or else of the match itself.
    fn find(&self, text: &Haystack) -> Result<Option<usize>> {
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

/// Rewrites the places where the two dialects read the same text differently, and counts up to `limit` elements.
fn respell(mut rest: &[u8], limit: usize) -> Result<(String, usize), String> {
    let mut out = String::new();
    let mut in_class = false;
    // The count so far, the count at each open group, and the count before what a repeat would apply to.
    let (mut elements, mut groups, mut operand) = (0usize, Vec::new(), 0);
    while let Some(&byte) = rest.first() {
        let before = if in_class || matches!(byte, b'*' | b'+' | b'?') { operand } else { elements };
        let repeated = std::mem::replace(&mut operand, before);
        let (used, spelling) = match (rest, in_class) {
            ([b'{', counts @ ..], false) if let Some((used, most)) = repeat_counts(counts) => {
                elements = (elements - repeated).saturating_mul(most.max(1)).saturating_add(repeated);
                operand = repeated;
                (used + 1, String::from_utf8_lossy(&rest[..=used]).into_owned())
            }
            ([b'\\', escaped @ ..], _) => respell_escape(escaped, in_class).ok_or("bad escape")?,
            ([b'[', b']', ..], false) => (2, r"[^\s\S]".into()),
            ([b'[', b'^', b']', ..], false) => (3, r"[\s\S]".into()),
            ([b'.', ..], false) => (1, r"[^\n\r]".into()),
            ([b'[', b':', name @ ..], true) => {
                let len = name.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
                if !name[len..].starts_with(b":]") {
                    return Err("bad class name".into());
                }
                (len + 4, String::from_utf8_lossy(&rest[..len + 4]).into_owned())
            }
            // The engine's comments and flags change how it reads the rest, which would defeat the counts.
            ([b'(', b'?' | b'*', ..], false) if !GROUP_KINDS.iter().any(|kind| rest.starts_with(kind.as_bytes())) => {
                return Err("unknown kind of group".into());
            }
            ([b'-', b'-', ..], true) => (2, format!("-{}", literal(b'-'))),
            ([b'[' | b'&' | b'~', ..], true) | ([0x80..=0xFF, ..], _) => (1, literal(byte)),
            _ => {
                match (byte, in_class) {
                    (b'[', _) => in_class = true,
                    (b']', _) => in_class = false,
                    (b'(', false) => groups.push(elements),
                    (b')', false) => operand = groups.pop().ok_or("unmatched `)`")?,
                    _ => {}
                }
                (1, char::from(byte).into())
            }
        };
        elements = elements.saturating_add(used.div_ceil(6));
        if elements > limit {
            return Err(format!("the patterns have over {MAX_ELEMENTS} elements, with their repeats written out"));
        }
        if groups.len() > MAX_NESTING {
            return Err(format!("groups nest more than {MAX_NESTING} deep"));
        }
        out.push_str(&spelling);
        rest = &rest[used..];
    }
    Ok((out, elements))
}

/// The length of the `m}`, `m,}` or `m,n}` that `rest` starts with, and its largest count.
fn repeat_counts(rest: &[u8]) -> Option<(usize, usize)> {
    let len = rest.iter().take_while(|byte| byte.is_ascii_digit() || b", ".contains(byte)).count();
    let count = |text: &[u8]| {
        let digits = text.iter().filter(|byte| byte.is_ascii_digit());
        digits.fold(0usize, |count, digit| count.saturating_mul(10).saturating_add(usize::from(digit - b'0')))
    };
    let most = rest[..len].split(|&byte| byte == b',').map(count).max()?;
    (rest.get(len) == Some(&b'}')).then_some((len + 1, most))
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
        // The engine's own classes cover all of Unicode, which makes them slow to compile.
        b'd' | b'D' | b's' | b'S' | b'w' | b'W' => {
            let name = match letter.to_ascii_lowercase() {
                b'd' => "digit",
                b's' => "space",
                _ => "word",
            };
            let class = format!("[:{}{name}:]", if letter.is_ascii_uppercase() { "^" } else { "" });
            (2, if in_class { class } else { format!("[{class}]") })
        }
        _ if b"bBfnrtv123456789".contains(&letter) => (2, format!("\\{}", char::from(letter))),
        _ => (2, literal(letter)),
    })
}

fn literal(byte: u8) -> String {
    format!("\\x{{{:x}}}", u32::from(stand_in(byte)))
}
