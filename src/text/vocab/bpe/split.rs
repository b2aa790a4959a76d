//! Runs a pre-tokenizer: splits text into the words inside which merges happen.
//!
//! Models publish their pre-tokenizers as regular expressions, all built from a handful of shapes.
//! Each shape is a [`Rule`] here, matched without backtracking, so any text takes linear time and
//! constant stack.

use hearth_base::Result;

use super::classes::{Class, digit, letter, letter_or_mark, newline, number, whitespace, word_prefix};
use crate::vocab::buffer;
use crate::vocab::unicode::{self, Char};

/// Alternatives, tried in order at each position. Every match becomes a word, and so does every
/// stretch between matches. A later stage splits each word of the stage before on its own.
pub(super) type Stage = &'static [Rule];

/// `prefix? body{min,max} tail{0,max_tail}`, then maybe a contraction.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub prefix: Option<Class>,
    pub body: Class,
    pub min: usize,
    pub max: usize,
    pub tail: Option<(Class, usize)>,
    pub contraction: bool,
}

/// One alternative of a pattern. `L`, `M` and `N` stand for letters, marks and numbers.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Run(Run),
    /// `first rest+`
    Pair(Class, Class),
    /// An exact ASCII string.
    Literal(&'static str),
    /// `open body{1,max} close`
    Enclosed {
        open: &'static str,
        body: Class,
        max: usize,
        close: char,
    },
    /// `'s|'t|'re|'ve|'m|'ll|'d`
    Contraction(Case),
    /// `[^\r\nLN]?upper*lower+|[^\r\nLN]?upper+lower*`, where only ASCII letters have a case.
    CasedWord {
        contraction: bool,
    },
    /// `[^\r\nLN]?(LM*( LM*)*)+`: words joined by single spaces.
    Phrase,
    /// `\s*[\r\n]+`
    ThroughLastNewline,
    /// `class+(?!\S)`: a run of blanks that leaves its last one to the word after it.
    Gap(Class),
    /// `\s{512}(?!\S)|\s{256}(?!\S)|…|\s`
    PowerOfTwoGap,
    /// `\s+$`
    FinalGap,
    /// A number in groups of three, counted from its end.
    Thousands,
    /// Like `Thousands`, but the text before a number stays with its first group.
    ThroughThousands,
    /// Up to where a multiple of three ASCII digits remains.
    UntilThousands,
}

/// Which spellings of a contraction match.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Case {
    Lower,
    Any,
    /// Any case, and `ſ` for `s`.
    Folded,
}

/// The words of a `text` that holds only well-formed characters.
pub(super) fn words<'a>(text: &'a [u8], stages: &[Stage]) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>> {
    let mut chars = buffer::with_capacity(text.len())?;
    chars.extend(unicode::chars(text));

    // Where each word ends, in characters.
    let mut ends = if chars.is_empty() { Vec::new() } else { vec![chars.len()] };
    for stage in stages {
        let mut finer = buffer::with_capacity(ends.len())?;
        let mut start = 0;
        for end in ends {
            Scanner::new(&chars[start..end]).split(stage, |cut| buffer::push(&mut finer, start + cut))?;
            start = end;
        }
        ends = finer;
    }

    let (mut rest, mut start) = (text, 0);
    Ok(ends.into_iter().map(move |end| {
        let (word, after) = rest.split_at(chars[start..end].iter().map(|c| c.utf8_len()).sum());
        (rest, start) = (after, end);
        word
    }))
}

/// Matches rules in one word, at positions that never decrease.
///
/// Some rules look to the end of a run but consume only a part of it. The scanner remembers the
/// current run of each kind, so that no run is measured twice.
struct Scanner<'a> {
    text: &'a [Char],
    blanks_end: usize,
    /// One past the last newline before `blanks_end`.
    newlines_end: usize,
    digits_end: usize,
}

impl<'a> Scanner<'a> {
    fn new(text: &'a [Char]) -> Self {
        Self { text, blanks_end: 0, newlines_end: 0, digits_end: 0 }
    }

    /// Reports the end of each word.
    fn split(mut self, stage: Stage, mut cut: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let (mut last_cut, mut at) = (0, 0);
        while at < self.text.len() {
            let Some(end) = stage.iter().find_map(|rule| self.end_of(rule, at)) else {
                at += 1;
                continue;
            };
            if last_cut < at {
                cut(at)?;
            }
            cut(end)?;
            (last_cut, at) = (end, end);
        }
        if last_cut < at { cut(at) } else { Ok(()) }
    }

    /// Where a match of `rule` that starts at `at` ends. No match is empty.
    fn end_of(&mut self, rule: &Rule, at: usize) -> Option<usize> {
        let end = match *rule {
            Rule::Run(ref run) => self.run(run, at)?,
            Rule::Pair(first, rest) => {
                (self.has(at, first) && self.has(at + 1, rest)).then(|| self.skip(rest, at + 1))?
            }
            Rule::Literal(text) => self.literal(text, at)?,
            Rule::Enclosed { open, body, max, close } => {
                let start = self.literal(open, at)?;
                let end = self.skip_at_most(body, start, max);
                (end > start && self.is(end, close)).then_some(end + 1)?
            }
            Rule::Contraction(case) => self.contraction(case, at)?,
            Rule::CasedWord { contraction } => {
                let end = self.after_prefix(Some(word_prefix), at, |start| self.ending_in_lower(start));
                let end = end.or_else(|| self.after_prefix(Some(word_prefix), at, |start| self.all_upper(start)))?;
                self.with_contraction(contraction, end)
            }
            Rule::Phrase => self.after_prefix(Some(word_prefix), at, |start| self.phrase(start))?,
            Rule::ThroughLastNewline => {
                self.measure_blanks(at);
                self.newlines_end
            }
            Rule::Gap(class) => self.leave_one_for_word(self.skip(class, at), at),
            Rule::PowerOfTwoGap => {
                let end = self.measure_blanks(at);
                let available = self.leave_one_for_word(end, at) - at;
                (end > at).then(|| at + (1 << available.clamp(1, 512).ilog2()))?
            }
            Rule::FinalGap => Some(self.measure_blanks(at)).filter(|&end| end == self.text.len())?,
            Rule::Thousands => self.group_end(at),
            Rule::ThroughThousands => self.group_end(self.skip(|c| !number(c), at)),
            Rule::UntilThousands => {
                let len = self.text.len();
                let starts_group = |&next: &usize| {
                    let digits = self.digits_left(digit, next);
                    digits > 0 && digits.is_multiple_of(3)
                };
                (at + 1..len).find(starts_group).unwrap_or(len)
            }
        };
        (end > at).then_some(end)
    }

    fn has(&self, at: usize, class: Class) -> bool {
        self.text.get(at).is_some_and(|&c| class(c))
    }

    fn is(&self, at: usize, wanted: char) -> bool {
        self.text.get(at).is_some_and(|c| c.is(wanted))
    }

    fn skip_at_most(&self, class: Class, at: usize, max: usize) -> usize {
        at + self.text[at..].iter().take(max).take_while(|&&c| class(c)).count()
    }

    fn skip(&self, class: Class, at: usize) -> usize {
        self.skip_at_most(class, at, usize::MAX)
    }

    fn literal(&self, text: &str, at: usize) -> Option<usize> {
        (at..).zip(text.chars()).all(|(at, c)| self.is(at, c)).then_some(at + text.len())
    }

    /// `prefix?` and then `body`: with the prefix if that works, otherwise without.
    fn after_prefix(&self, prefix: Option<Class>, at: usize, body: impl Fn(usize) -> Option<usize>) -> Option<usize> {
        prefix.filter(|&prefix| self.has(at, prefix)).and_then(|_| body(at + 1)).or_else(|| body(at))
    }

    fn run(&self, run: &Run, at: usize) -> Option<usize> {
        let mut end = self.after_prefix(run.prefix, at, |start| {
            Some(self.skip_at_most(run.body, start, run.max)).filter(|end| end - start >= run.min)
        })?;
        if let Some((tail, max)) = run.tail {
            end = self.skip_at_most(tail, end, max);
        }
        Some(self.with_contraction(run.contraction, end))
    }

    fn contraction(&self, case: Case, at: usize) -> Option<usize> {
        if !self.is(at, '\'') {
            return None;
        }
        let letter_at = |at: usize| match char::from_u32(self.text.get(at)?.code)? {
            'ſ' if case == Case::Folded => Some('s'),
            c if case == Case::Lower => Some(c),
            c => Some(c.to_ascii_lowercase()),
        };
        match (letter_at(at + 1)?, letter_at(at + 2)) {
            ('s' | 't' | 'm' | 'd', _) => Some(at + 2),
            ('r' | 'v', Some('e')) | ('l', Some('l')) => Some(at + 3),
            _ => None,
        }
    }

    fn with_contraction(&self, wanted: bool, end: usize) -> usize {
        wanted.then(|| self.contraction(Case::Any, end)).flatten().unwrap_or(end)
    }

    /// `upper*lower+`. Characters without a case count as both.
    fn ending_in_lower(&self, start: usize) -> Option<usize> {
        let capitals_end = self.skip(upper, start);
        let last_lower = (start..=capitals_end).rev().find(|&at| self.has(at, lower))?;
        Some(self.skip(lower, last_lower))
    }

    /// `upper+`, which is all that `upper+lower*` can match where `upper*lower+` has failed.
    fn all_upper(&self, start: usize) -> Option<usize> {
        Some(self.skip(upper, start)).filter(|&end| end > start)
    }

    fn phrase(&self, start: usize) -> Option<usize> {
        let mut end = self.has(start, letter).then(|| self.skip(letter_or_mark, start))?;
        while self.is(end, ' ') && self.has(end + 1, letter) {
            end = self.skip(letter_or_mark, end + 1);
        }
        Some(end)
    }

    /// The end of the whitespace at `at`.
    fn measure_blanks(&mut self, at: usize) -> usize {
        if at >= self.blanks_end {
            self.blanks_end = self.skip(whitespace, at);
            let last_newline = (at..self.blanks_end).rev().find(|&at| self.has(at, newline));
            self.newlines_end = last_newline.map_or(0, |at| at + 1);
        }
        self.blanks_end
    }

    fn leave_one_for_word(&self, blanks_end: usize, at: usize) -> usize {
        let word_follows = blanks_end > at && self.has(blanks_end, |c| !whitespace(c));
        blanks_end - usize::from(word_follows)
    }

    /// How many digits remain from `at`. A stage uses only one class of digits.
    fn digits_left(&mut self, digits: Class, at: usize) -> usize {
        if at >= self.digits_end {
            self.digits_end = self.skip(digits, at);
        }
        self.digits_end - at
    }

    fn group_end(&mut self, at: usize) -> usize {
        match self.digits_left(number, at) {
            0 => at,
            digits => at + (digits - 1) % 3 + 1,
        }
    }
}

fn upper(c: Char) -> bool {
    letter_or_mark(c) && !c.within(&[('a'.into(), 'z'.into())])
}

fn lower(c: Char) -> bool {
    letter_or_mark(c) && !c.within(&[('A'.into(), 'Z'.into())])
}
