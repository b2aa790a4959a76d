//! From tokens back to bytes.

use hearth_base::Result;

use super::bpe::alphabet;
use super::table::{Strings, TokenTable};
use super::unicode::{self, Char, SPACE_MARK};
use super::{Attr, buffer};

/// How a vocabulary writes the text of its ordinary tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spelling {
    /// As it is.
    Verbatim,
    /// With U+2581 for a space.
    SpaceMarks,
    /// One printable character for each byte, as GPT-2 does.
    ByteLevel,
    /// Not at all: a token reads as its id in hexadecimal.
    HexId,
}

/// The bytes that each token stands for.
pub(super) fn render_all(table: &TokenTable, spelling: Spelling) -> Result<Strings> {
    let mut pieces = Strings::default();
    let mut piece = Vec::new();
    for token in table.ids() {
        let (text, attr) = (table.text(token), table.attr(token));
        piece.clear();
        if spelling == Spelling::HexId {
            piece = format!("{token:x}").into_bytes();
        } else if attr.intersects(Attr::SPECIAL) {
            buffer::append(&mut piece, text)?;
        } else if attr.intersects(Attr::NORMAL) {
            match spelling {
                Spelling::SpaceMarks => buffer::append_replacing(&mut piece, text, SPACE_MARK, b" ")?,
                Spelling::ByteLevel => decode_byte_level(text, &mut piece)?,
                Spelling::Verbatim | Spelling::HexId => buffer::append(&mut piece, text)?,
            }
        } else if attr.intersects(Attr::BYTE) {
            piece.push(byte_value(text).unwrap_or(0));
        }
        pieces.push(&piece)?;
    }
    Ok(pieces)
}

/// Reads `<0xNN>`.
fn byte_value(text: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(text.get(3..5)?).ok()?, 16).ok()
}

/// The report of a stray character quotes the token, and does so for each one. Past this length
/// the quote is cut, so that a piece cannot grow with the square of its token.
const LONGEST_QUOTE: usize = 256;

fn decode_byte_level(text: &[u8], piece: &mut Vec<u8>) -> Result<()> {
    for code in unicode::code_points(text) {
        if let Some(byte) = alphabet::byte_of(code) {
            buffer::push(piece, byte)?;
            continue;
        }
        // llama.cpp shows a character from outside the alphabet like this.
        let mut stray = Vec::new();
        Char::new(code).write(&mut stray)?;
        let hex: String = stray.iter().map(|byte| format!("{byte:02x}")).collect();
        let quote = &text[..text.len().min(LONGEST_QUOTE)];
        for part in [b"[UNK_BYTE_0x", hex.as_bytes(), quote, b"]"] {
            buffer::append(piece, part)?;
        }
    }
    Ok(())
}

/// Removes the spaces that word-level tokenizers leave before punctuation and contractions.
pub(super) fn clean_spaces(text: &mut Vec<u8>) {
    remove_space_before(text, &[b"?", b"!", b".", b","]);
    close_up_apostrophes(text);
    remove_space_before(text, &[b"'s", b"'m", b"'re", b"'ve"]);
}

fn remove_space_before(text: &mut Vec<u8>, followers: &[&[u8]]) {
    rewrite_in_place(text, |rest| match rest {
        [b' ', after @ ..] if followers.iter().any(|follower| after.starts_with(follower)) => (2, after[0]),
        _ => (1, rest[0]),
    });
}

fn close_up_apostrophes(text: &mut Vec<u8>) {
    rewrite_in_place(text, |rest| if rest.starts_with(b" ' ") { (3, b'\'') } else { (1, rest[0]) });
}

/// `step` sees the unread text, and says how many bytes to replace with which one.
fn rewrite_in_place(text: &mut Vec<u8>, step: impl Fn(&[u8]) -> (usize, u8)) {
    let (mut read, mut written) = (0, 0);
    while read < text.len() {
        let (consumed, byte) = step(&text[read..]);
        text[written] = byte;
        read += consumed;
        written += 1;
    }
    text.truncate(written);
}
