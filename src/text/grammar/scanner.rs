//! The lexical side of GBNF: blanks, names, numbers and escapes.

use hearth_base::{Error, Result, err};

/// How much of the offending text an error quotes.
const QUOTED_BYTES: usize = 24;

pub(super) struct Scanner<'a> {
    text: &'a [u8],
    rest: &'a [u8],
}

pub(super) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, rest: text }
    }

    /// An error that says what is wrong and where.
    pub fn error(&self, problem: &str) -> Error {
        let done = &self.text[..self.text.len() - self.rest.len()];
        let line = done.split(|&byte| byte == b'\n').count();
        let quoted = String::from_utf8_lossy(&self.rest[..self.rest.len().min(QUOTED_BYTES)]);
        err!("grammar line {line}: {problem} at {quoted:?}")
    }

    pub fn peek(&self) -> Option<u8> {
        self.rest.first().copied()
    }

    pub fn looking_at(&self, expected: &str) -> bool {
        self.rest.starts_with(expected.as_bytes())
    }

    /// Consumes `expected` if it comes next.
    pub fn eat(&mut self, expected: &str) -> bool {
        let found = self.looking_at(expected);
        if found {
            self.take(expected.len());
        }
        found
    }

    pub fn expect(&mut self, expected: &str) -> Result<()> {
        if self.eat(expected) { Ok(()) } else { Err(self.error(&format!("expected `{expected}`"))) }
    }

    fn take(&mut self, count: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(count.min(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        self.take(self.rest.iter().take_while(|&&byte| wanted(byte)).count())
    }

    /// Skips blanks and comments, and line ends too if `across_lines`.
    pub fn skip_blanks(&mut self, across_lines: bool) {
        let is_line_end = |byte| matches!(byte, b'\r' | b'\n');
        loop {
            self.take_while(|byte| matches!(byte, b' ' | b'\t') || (across_lines && is_line_end(byte)));
            if !self.eat("#") {
                return;
            }
            self.take_while(|byte| !is_line_end(byte));
        }
    }

    pub fn name(&mut self) -> Result<&'a [u8]> {
        match self.take_while(is_name_byte) {
            [] => Err(self.error("expected a rule name")),
            name => Ok(name),
        }
    }

    /// A decimal number.
    pub fn number<T: std::str::FromStr>(&mut self) -> Result<T> {
        match self.take_while(|byte| byte.is_ascii_digit()) {
            [] => Err(self.error("expected a number")),
            digits => String::from_utf8_lossy(digits).parse().map_err(|_| self.error("number too large")),
        }
    }

    /// Everything up to and including the next `last`.
    pub fn through(&mut self, last: u8) -> Result<&'a [u8]> {
        match self.rest.iter().position(|&byte| byte == last) {
            Some(index) => Ok(self.take(index + 1)),
            None => Err(self.error(&format!("missing `{}`", char::from(last)))),
        }
    }

    /// One character of a string or a class, plain or escaped.
    pub fn code_point(&mut self) -> Result<u32> {
        if self.eat("\\") {
            return self.escape();
        }
        let first = self.peek().ok_or_else(|| self.error("unfinished string or class"))?;
        let width = first.leading_ones().clamp(1, 4) as usize;
        let encoded = self.rest.get(..width).and_then(|bytes| str::from_utf8(bytes).ok());
        let decoded = encoded.and_then(|text| text.chars().next());
        let code = decoded.ok_or_else(|| self.error("invalid UTF-8"))?;
        self.take(width);
        Ok(code.into())
    }

    fn escape(&mut self) -> Result<u32> {
        let byte = match self.peek() {
            Some(b'x') => return self.hex(2),
            Some(b'u') => return self.hex(4),
            Some(b'U') => return self.hex(8),
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b't') => b'\t',
            Some(byte @ (b'\\' | b'"' | b'[' | b']' | b'-')) => byte,
            _ => return Err(self.error("unknown escape")),
        };
        self.take(1);
        Ok(byte.into())
    }

    /// The value of the `count` hexadecimal digits after an escape's letter.
    fn hex(&mut self, count: usize) -> Result<u32> {
        let value = self.rest.get(1..=count).and_then(hex_value);
        let value = value.ok_or_else(|| self.error(&format!("expected {count} hex digits")))?;
        self.take(count + 1);
        Ok(value)
    }
}

/// The value of at most eight hexadecimal digits.
pub(super) fn hex_value(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |value, &digit| Some(value << 4 | char::from(digit).to_digit(16)?))
}
