//! The character classes that pre-tokenizers use.
//!
//! Several lists are wider or narrower than their names suggest. They are the ones that the models'
//! patterns spell out, as llama.cpp reads them: there a range never matches whitespace.

use crate::vocab::unicode::{Category, Char};

pub(super) type Class = fn(Char) -> bool;

pub(super) fn letter(c: Char) -> bool {
    c.category == Category::Letter
}

pub(super) fn number(c: Char) -> bool {
    c.category == Category::Number
}

pub(super) fn whitespace(c: Char) -> bool {
    c.category == Category::Whitespace
}

pub(super) fn punctuation(c: Char) -> bool {
    c.category == Category::Punctuation
}

pub(super) fn letter_or_mark(c: Char) -> bool {
    matches!(c.category, Category::Letter | Category::Mark)
}

pub(super) fn punctuation_or_symbol(c: Char) -> bool {
    matches!(c.category, Category::Punctuation | Category::Symbol)
}

/// `[^\s\p{L}\p{N}]`
pub(super) fn other(c: Char) -> bool {
    !matches!(c.category, Category::Whitespace | Category::Letter | Category::Number)
}

/// `[^\r\n\p{L}\p{N}]`: the one character that may lead a word.
pub(super) fn word_prefix(c: Char) -> bool {
    !(newline(c) || letter(c) || number(c))
}

pub(super) fn space(c: Char) -> bool {
    c.is(' ')
}

pub(super) fn newline(c: Char) -> bool {
    c.is('\n') || c.is('\r')
}

pub(super) fn newline_or_slash(c: Char) -> bool {
    newline(c) || c.is('/')
}

pub(super) fn digit(c: Char) -> bool {
    c.code < 0x80 && number(c)
}

pub(super) fn ascii_letter(c: Char) -> bool {
    c.code < 0x80 && letter(c)
}

pub(super) fn ascii_punctuation(c: Char) -> bool {
    c.code < 0x80 && punctuation_or_symbol(c)
}

pub(super) fn one_of(c: Char, list: &str) -> bool {
    list.chars().any(|listed| c.is(listed))
}

pub(super) fn kanji_or_kana(c: Char) -> bool {
    c.within(&[(0x3040, 0x30FF), (0x4E00, 0x9FA5)])
}

/// Kimi's `\p{Han}`.
pub(super) fn han(c: Char) -> bool {
    c.within(&[(0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF)])
        || c.within(&[(0x20000, 0x2A6DF), (0x2A700, 0x2EBEF), (0x2F800, 0x2FA1F)])
}

pub(super) fn deepseek_asian(c: Char) -> bool {
    !whitespace(c) && c.within(&[(0x800, 0x9FA5), (0xAC00, 0xD7FF)])
}

pub(super) fn deepseek_punctuation(c: Char) -> bool {
    c.within(&[(0x21, 0x2F), (0x3A, 0x7E), (0x2018, 0x201F)])
        || c.within(&[(0x3001, 0x3002), (0xFF01, 0xFF0F), (0xFF1A, 0xFF5E)])
}

pub(super) fn deepseek_letter(c: Char) -> bool {
    let range = DEEPSEEK_LETTERS.partition_point(|&(_, last)| last < c.code);
    DEEPSEEK_LETTERS.get(range).is_some_and(|&(first, _)| first <= c.code)
}

pub(super) fn afmoe_asian(c: Char) -> bool {
    c.code >= 0x80 && c.within(AFMOE_ASIAN)
}

#[rustfmt::skip]
const AFMOE_ASIAN: &[(u32, u32)] = &[
    (0xE40, 0xEFF), (0x1000, 0x109F), (0x1100, 0x11FF), (0x1780, 0x17FF), (0x2F00, 0x2FDF),
    (0x3040, 0x30FF), (0x3400, 0x4DBF), (0x4E00, 0xFAFF), (0xFF65, 0xFF9F),
];

/// Letters of the scripts that have case, sorted.
#[rustfmt::skip]
const DEEPSEEK_LETTERS: &[(u32, u32)] = &[
    (0x41, 0x5A), (0x61, 0x7A), (0xB5, 0xB5), (0xC0, 0xD6), (0xD8, 0xF6), (0xF8, 0x1BA),
    (0x1BC, 0x1BF), (0x1C4, 0x293), (0x295, 0x2AF), (0x370, 0x373), (0x376, 0x376),
    (0x377, 0x377), (0x37B, 0x37D), (0x37F, 0x37F), (0x386, 0x386), (0x388, 0x38A),
    (0x38C, 0x38C), (0x38E, 0x3A1), (0x3A3, 0x3F5), (0x3F7, 0x481), (0x48A, 0x52F),
    (0x531, 0x556), (0x10A0, 0x10C5), (0x13A0, 0x13F5), (0x13F8, 0x13FD), (0x1C90, 0x1CBA),
    (0x1CBD, 0x1CBF), (0x1D00, 0x1D2B), (0x1D6B, 0x1D77), (0x1D79, 0x1D9A), (0x1E00, 0x1F15),
    (0x1F18, 0x1F1D), (0x1F20, 0x1F45), (0x1F48, 0x1F4D), (0x1F50, 0x1F57), (0x1F59, 0x1F59),
    (0x1F5B, 0x1F5B), (0x1F5D, 0x1F5D), (0x1F5F, 0x1F7D), (0x1F80, 0x1FB4), (0x1FB6, 0x1FBC),
    (0x1FBE, 0x1FBE), (0x1FC2, 0x1FC4), (0x1FC6, 0x1FCC), (0x1FD0, 0x1FD3), (0x1FD6, 0x1FDB),
    (0x1FE0, 0x1FEC), (0x1FF2, 0x1FF4), (0x1FF6, 0x1FFC), (0x2102, 0x2102), (0x2107, 0x2107),
    (0x210A, 0x2113), (0x2115, 0x2115), (0x2119, 0x211D), (0x2124, 0x2124), (0x2126, 0x2126),
    (0x2128, 0x2128), (0x212A, 0x212D), (0x212F, 0x2134), (0x2139, 0x2139), (0x213C, 0x213F),
    (0x2145, 0x2149), (0x214E, 0x214E), (0x2183, 0x2183), (0x2184, 0x2184), (0x2C00, 0x2C7B),
    (0x2C7E, 0x2CE4), (0x2CEB, 0x2CEE), (0x2CF2, 0x2CF2), (0x2CF3, 0x2CF3), (0xA640, 0xA66D),
    (0xA680, 0xA69B), (0xA722, 0xA76F), (0xA771, 0xA787), (0xA78B, 0xA78E), (0xAB70, 0xABBF),
    (0xFB00, 0xFB06), (0xFB13, 0xFB17), (0xFF21, 0xFF3A), (0xFF41, 0xFF5A), (0x10400, 0x1044F),
    (0x104B0, 0x104D3), (0x104D8, 0x104FB), (0x10C80, 0x10CB2), (0x10CC0, 0x10CF2),
    (0x118A0, 0x118DF), (0x1E900, 0x1E943),
];
