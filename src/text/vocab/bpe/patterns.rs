//! The split patterns of the pre-tokenizers, as data for [`super::split`].

use super::classes::*;
use super::split::Rule::{
    CasedWord, Contraction, Enclosed, FinalGap, Gap, Literal, Phrase, PowerOfTwoGap, Thousands, ThroughLastNewline,
    ThroughThousands, UntilThousands,
};
use super::split::{Case, Rule, Run, Stage};
use crate::vocab::unicode::Category;

const MANY: usize = usize::MAX;

/// `body+`, to be adjusted with `..`.
const fn plus(body: Class) -> Run {
    Run { prefix: None, body, min: 1, max: MANY, tail: None, contraction: false }
}

/// `body+`
const fn some(body: Class) -> Rule {
    Rule::Run(plus(body))
}

/// `body{1,max}`
const fn up_to(max: usize, body: Class) -> Rule {
    Rule::Run(Run { max, ..plus(body) })
}

/// `prefix?body+`
const fn led(prefix: Class, body: Class) -> Rule {
    Rule::Run(Run { prefix: Some(prefix), ..plus(body) })
}

/// ` ?body+tail*`
const fn signs(body: Class, tail: Class) -> Rule {
    Rule::Run(Run { prefix: Some(space), tail: Some((tail, MANY)), ..plus(body) })
}

/// `[^\r\n\p{L}\p{N}]?body+`, with the contraction that follows.
const fn contracted(body: Class) -> Rule {
    Rule::Run(Run { prefix: Some(word_prefix), contraction: true, ..plus(body) })
}

const CONTRACTION: Rule = Contraction(Case::Any);
const WORD: Rule = led(word_prefix, letter);
const ONE_DIGIT: Rule = up_to(1, number);
const THREE_DIGITS: Rule = up_to(3, number);
const SIGNS: Rule = signs(other, newline);
const SIGNS_AND_SLASHES: Rule = signs(other, newline_or_slash);
const GAP: Rule = Gap(whitespace);
const BLANKS: Rule = some(whitespace);

/// A stage that ends as most do: `…|\s*[\r\n]+|\s+(?!\S)|\s+`.
macro_rules! then_whitespace {
    ($($rule:expr),+ $(,)?) => {
        &[$($rule),+, ThroughLastNewline, GAP, BLANKS]
    };
}

const GPT2_WORDS: Stage =
    &[Contraction(Case::Lower), led(space, letter), led(space, number), led(space, other), GAP, BLANKS];
const QWEN2_WORDS: Stage = then_whitespace![CONTRACTION, WORD, ONE_DIGIT, SIGNS];
const ASCII_TRIPLES: Stage = &[Rule::Run(Run { min: 3, max: 3, ..plus(digit) })];
const KANJI_AND_KANA: Stage = &[some(kanji_or_kana)];
const LINE_RUNS: Stage = &[some(|c| c.is('\n'))];

pub(super) const GPT2: &[Stage] = &[GPT2_WORDS];
pub(super) const STARCODER: &[Stage] = &[&[ONE_DIGIT], GPT2_WORDS];
pub(super) const DEFAULT: &[Stage] =
    &[&[some(|c| punctuation(c) || one_of(c, "$+<=>^~|"))], GPT2_WORDS, &[some(number)], ASCII_TRIPLES];
pub(super) const FALCON: &[Stage] = &[&[some(|c| punctuation(c) || ascii_punctuation(c))], GPT2_WORDS, ASCII_TRIPLES];
pub(super) const CHAMELEON: &[Stage] = &[
    &[Enclosed { open: "<sentinel:", body: digit, max: MANY, close: '>' }],
    &[Enclosed { open: "IMGIMG", body: |c| one_of(c, "ABCDEFGHI"), max: 4, close: 'Z' }],
    &[Literal("\t"), Literal("\n"), Literal("    "), Literal("  ")],
    &[ONE_DIGIT],
    &[up_to(1, |c| punctuation(c) || ascii_punctuation(c))],
    GPT2_WORDS,
];

pub(super) const LLAMA3: &[Stage] = &[then_whitespace![CONTRACTION, WORD, THREE_DIGITS, SIGNS]];
pub(super) const QWEN2: &[Stage] = &[QWEN2_WORDS];
pub(super) const LAGUNA: &[Stage] = &[LINE_RUNS, QWEN2_WORDS];
pub(super) const QWEN35: &[Stage] = &[then_whitespace![
    CONTRACTION,
    led(word_prefix, letter_or_mark),
    ONE_DIGIT,
    signs(|c| other(c) && c.category != Category::Mark, newline),
]];
pub(super) const K2_HORIZON: &[Stage] = &[then_whitespace![
    Contraction(Case::Folded),
    led(word_prefix, |c| letter_or_mark(c) || one_of(c, "\u{200C}\u{200D}")),
    THREE_DIGITS,
    SIGNS,
]];
pub(super) const JAIS2: &[Stage] = &[&[CONTRACTION, WORD, THREE_DIGITS, SIGNS, ThroughLastNewline, PowerOfTwoGap]];
pub(super) const MINICPM5: &[Stage] = &[&[THREE_DIGITS], then_whitespace![CONTRACTION, WORD, some(number), SIGNS]];
pub(super) const SEED_CODER: &[Stage] = &[then_whitespace![CONTRACTION, WORD, ONE_DIGIT, led(space, other)]];
pub(super) const UFAKZEKA: &[Stage] = &[then_whitespace![WORD, ONE_DIGIT, SIGNS]];
pub(super) const EXAONE_MOE: &[Stage] = &[then_whitespace![
    CONTRACTION,
    Phrase,
    ONE_DIGIT,
    Rule::Run(Run { prefix: Some(space), tail: Some((newline_or_slash, 1)), ..plus(other) }),
]];
pub(super) const KIMI_K2: &[Stage] =
    &[then_whitespace![some(han), contracted(|c| letter(c) && !han(c)), THREE_DIGITS, SIGNS]];

pub(super) const GPT4O: &[Stage] =
    &[then_whitespace![CasedWord { contraction: true }, THREE_DIGITS, SIGNS_AND_SLASHES]];
pub(super) const TEKKEN: &[Stage] = &[then_whitespace![CasedWord { contraction: false }, ONE_DIGIT, SIGNS_AND_SLASHES]];
pub(super) const TEKKEN_THOUSANDS: &[Stage] =
    &[then_whitespace![CasedWord { contraction: false }, Thousands, SIGNS_AND_SLASHES]];

// The next three models split words by case too, but llama.cpp reads their `\p{Lu}` and `\p{Ll}`
// as any letter, and its ids are the ones to match.
const UNCASED_WORD: Rule = contracted(letter_or_mark);
pub(super) const FLINT: &[Stage] =
    &[&[THREE_DIGITS], KANJI_AND_KANA, then_whitespace![UNCASED_WORD, signs(punctuation_or_symbol, newline)]];
pub(super) const TINY_AYA: &[Stage] =
    &[&[ThroughThousands], then_whitespace![UNCASED_WORD, THREE_DIGITS, SIGNS_AND_SLASHES]];
pub(super) const YOUTU: &[Stage] = &[
    &[
        some(|c| c.within(&[(0x3131, 0x318E), (0xAC00, 0xD7A3)])),
        some(|c| c.within(&[(0x3001, 0x303F), (0xFE30, 0xFE4F)]) || one_of(c, "！…“”‘’—：；，")),
        some(|c| c.within(&[(0x3105, 0x312F)])),
        some(kanji_or_kana),
    ],
    then_whitespace![UNCASED_WORD, ONE_DIGIT, SIGNS_AND_SLASHES],
];

const LINE_BREAKS: Stage = &[up_to(1, newline)];
pub(super) const DEEPSEEK_LLM: &[Stage] = &[
    LINE_BREAKS,
    &[led(whitespace, deepseek_letter)],
    &[led(whitespace, deepseek_punctuation)],
    &[FinalGap],
    &[some(deepseek_asian)],
    &[some(number)],
];
pub(super) const DEEPSEEK_CODER: &[Stage] =
    &[LINE_BREAKS, &[led(whitespace, letter)], &[led(whitespace, punctuation)], &[some(deepseek_asian)], &[ONE_DIGIT]];

const DEEPSEEK3_WORD: Rule = led(|c| !(newline(c) || letter(c) || punctuation_or_symbol(c)), letter_or_mark);
/// `[[:punct:]][A-Za-z]+`
const SIGN_AND_LETTERS: Rule = Rule::Pair(ascii_punctuation, ascii_letter);
const DEEPSEEK3_WORDS: Stage =
    then_whitespace![SIGN_AND_LETTERS, DEEPSEEK3_WORD, signs(punctuation_or_symbol, newline)];
pub(super) const DEEPSEEK3: &[Stage] = &[&[THREE_DIGITS], KANJI_AND_KANA, DEEPSEEK3_WORDS];
pub(super) const AFMOE: &[Stage] = &[&[ThroughThousands], &[some(afmoe_asian)], DEEPSEEK3_WORDS];
pub(super) const SPARK: &[Stage] = &[
    &[THREE_DIGITS],
    KANJI_AND_KANA,
    &[SIGN_AND_LETTERS, DEEPSEEK3_WORD, led(space, punctuation_or_symbol), up_to(1, newline), GAP, BLANKS],
    &[ONE_DIGIT],
];

const BLOOM_WORDS: Stage = &[led(space, |c| !whitespace(c) && !one_of(c, "()|.,!?…。，、।۔،"))];
pub(super) const BLOOM: &[Stage] = &[BLOOM_WORDS];
pub(super) const VIKING: &[Stage] = &[BLOOM_WORDS, &[ONE_DIGIT]];

pub(super) const SUPERBPE: &[Stage] = &[&[some(number)], &[UntilThousands]];
pub(super) const ZONOS3: &[Stage] = &[&[
    THREE_DIGITS,
    Rule::Run(Run { prefix: Some(space), min: 2, tail: Some((newline_or_slash, MANY)), ..plus(other) }),
    Gap(space),
]];
pub(super) const SOPRANO: &[Stage] = &[&[ONE_DIGIT], &[BLANKS, some(|c| letter(c) || number(c) || c.is('_'))]];
pub(super) const LINES: &[Stage] = &[LINE_RUNS];
pub(super) const WHITESPACE: &[Stage] = &[&[BLANKS]];
