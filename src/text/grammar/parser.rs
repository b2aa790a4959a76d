//! GBNF text to a [`Program`]. Open brackets live on an explicit stack.

use std::collections::HashMap;

use hearth_base::sys::ensure_room;
use hearth_base::{Error, Result, err};

use super::analysis;
use super::program::{Address, Class, Op, Program, START, Symbol};
use super::scanner::{Scanner, is_name_byte};
use crate::vocab::Vocab;

/// The longest grammar text, in bytes.
const MAX_TEXT: usize = 8 << 20;
/// The most operations once counted repeats are written out.
const MAX_OPS: usize = 4 << 20;
/// The most rules, named or made for a bracket or a repeat.
const MAX_RULES: usize = 1 << 20;
/// The largest count in `{m,n}`. As in llama.cpp, a larger `n` means no upper bound.
const MAX_REPEAT: u64 = 2000;

/// Bounds on the many small allocations of parsing, for each byte of text, and then of analysis.
const TEXT_BYTE_BYTES: usize = 96;
const OP_BYTES: usize = 48;
const RULE_BYTES: usize = 320;

/// Parses and checks `text`, whose start rule is `root`. `vocab` resolves `<token>` terminals.
pub(super) fn parse(text: &[u8], root: &[u8], vocab: Option<&Vocab>) -> Result<Program> {
    if text.len() > MAX_TEXT {
        return Err(err!("grammar is longer than {MAX_TEXT} bytes"));
    }
    ensure_room(TEXT_BYTE_BYTES * text.len())?;
    let ops = vec![Op::once(Symbol::Accept); 2];
    let mut parser = Parser {
        scanner: Scanner::new(text),
        vocab,
        program: Program { ops, ..Program::default() },
        rule_ids: HashMap::new(),
        names: Vec::new(),
        current_name: &[],
        unfinished: Vec::new(),
    };
    parser.scanner.skip_blanks(true);
    while parser.scanner.peek().is_some() {
        parser.definition()?;
        parser.scanner.skip_blanks(true);
    }
    let root = parser.named_rule(root)?;
    let Parser { mut program, names, .. } = parser;
    program.ops[START as usize] = Op::once(Symbol::Call(root));
    ensure_room(OP_BYTES * program.ops.len() + RULE_BYTES * names.len())?;
    analysis::link(program, &names)
}

/// A rule or bracket being read.
struct Scope {
    /// The alternatives that are complete.
    alternatives: Vec<Address>,
    /// Where the current alternative starts in [`Parser::unfinished`].
    sequence: usize,
    /// Where its last element, which a repeat would apply to, starts there.
    element: usize,
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    vocab: Option<&'a Vocab>,
    program: Program,
    rule_ids: HashMap<&'a [u8], u32>,
    /// Per rule, its name or that of the definition it is part of.
    names: Vec<&'a [u8]>,
    current_name: &'a [u8],
    /// The current alternatives of all open scopes, outermost first.
    unfinished: Vec<Op>,
}

impl<'a> Parser<'a> {
    /// Reads `name ::= ...`. A later definition replaces an earlier one.
    fn definition(&mut self) -> Result<()> {
        self.current_name = self.scanner.name()?;
        let rule = self.named_rule(self.current_name)?;
        self.scanner.skip_blanks(false);
        self.scanner.expect("::=")?;
        self.scanner.skip_blanks(true);
        self.program.rules[rule as usize] = self.body()?;
        Ok(())
    }

    /// Reads alternatives up to the first line end outside brackets.
    fn body(&mut self) -> Result<Vec<Address>> {
        let mut scope = self.open_scope();
        let mut enclosing = Vec::new();
        loop {
            let nested = !enclosing.is_empty();
            self.scanner.skip_blanks(nested);
            if self.scanner.eat("|") {
                scope.alternatives.push(self.finish_sequence(scope.sequence)?);
                scope.element = scope.sequence;
                self.scanner.skip_blanks(true);
            } else if self.scanner.eat("(") {
                if enclosing.len() == MAX_RULES {
                    return Err(self.too_large());
                }
                enclosing.push(std::mem::replace(&mut scope, self.open_scope()));
            } else if let Some((min, max)) = self.repeat_counts(nested)? {
                self.repeat(scope.element, min, max)?;
            } else if matches!(self.scanner.peek(), None | Some(b')' | b'\r' | b'\n')) {
                scope.alternatives.push(self.finish_sequence(scope.sequence)?);
                let Some(outer) = enclosing.pop() else {
                    return Ok(scope.alternatives);
                };
                self.scanner.expect(")")?;
                let group = self.new_rule(self.current_name, scope.alternatives)?;
                scope = Scope { element: self.unfinished.len(), ..outer };
                self.emit(Op::once(Symbol::Call(group)))?;
            } else {
                scope.element = self.unfinished.len();
                self.element()?;
            }
        }
    }

    fn open_scope(&self) -> Scope {
        let start = self.unfinished.len();
        Scope { alternatives: Vec::new(), sequence: start, element: start }
    }

    /// Reads a string, a class, a token terminal or a reference.
    fn element(&mut self) -> Result<()> {
        if self.scanner.eat("\"") {
            while !self.scanner.eat("\"") {
                let code = self.scanner.code_point()?;
                self.emit(Op::once(Symbol::Char(code)))?;
            }
            return Ok(());
        }
        if self.scanner.eat("[]") || self.scanner.eat("[^]") {
            // An empty class stands for the empty string.
            return Ok(());
        }
        let symbol = if self.scanner.eat("[") {
            let class = self.char_class()?;
            Symbol::Chars(self.add_class(class))
        } else if self.scanner.eat(".") {
            Symbol::Chars(self.add_class(Class::new(Vec::new(), true)))
        } else if matches!(self.scanner.peek(), Some(b'<' | b'!')) {
            let class = self.token_class()?;
            Symbol::Tokens(self.add_class(class))
        } else if self.scanner.peek().is_some_and(is_name_byte) {
            let name = self.scanner.name()?;
            Symbol::Call(self.named_rule(name)?)
        } else {
            return Err(self.scanner.error("unexpected character"));
        };
        self.emit(Op::once(symbol))
    }

    /// Reads the rest of `[a-z_]` or `[^...]`.
    fn char_class(&mut self) -> Result<Class> {
        let negated = self.scanner.eat("^");
        let mut ranges = Vec::new();
        while !self.scanner.eat("]") {
            let first = self.scanner.code_point()?;
            let is_range = !self.scanner.looking_at("-]") && self.scanner.eat("-");
            ranges.push(first..=if is_range { self.scanner.code_point()? } else { first });
        }
        Ok(Class::new(ranges, negated))
    }

    /// Reads `<text>` or `<[1,5-9]>`, either of which `!` negates.
    fn token_class(&mut self) -> Result<Class> {
        let negated = self.scanner.eat("!");
        if !self.scanner.eat("<[") {
            let token = self.spelled_token()?;
            return Ok(Class::new(vec![token..=token], negated));
        }
        let mut ranges = Vec::new();
        while ranges.is_empty() || self.scanner.eat(",") {
            let first: u32 = self.scanner.number()?;
            let last = if self.scanner.eat("-") { self.scanner.number()? } else { first };
            if last < first {
                return Err(self.scanner.error("token range runs backwards"));
            }
            ranges.push(first..=last);
        }
        self.scanner.expect("]>")?;
        Ok(Class::new(ranges, negated))
    }

    fn spelled_token(&mut self) -> Result<u32> {
        if !self.scanner.looking_at("<") {
            return Err(self.scanner.error("expected `<` after `!`"));
        }
        let spelling = self.scanner.through(b'>')?;
        let vocab = self.vocab.ok_or_else(|| self.scanner.error("a token cannot be named without a vocabulary"))?;
        match vocab.tokenize(spelling, false, true)?[..] {
            [token] => Ok(token as u32),
            _ => Err(self.scanner.error(&format!("{:.64} is not one token", spelling.escape_ascii().to_string()))),
        }
    }

    /// Reads `*`, `+`, `?` or `{m,n}` if one comes next. A maximum of `None` is unbounded.
    fn repeat_counts(&mut self, nested: bool) -> Result<Option<(u16, Option<u16>)>> {
        for (sign, counts) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.scanner.eat(sign) {
                return Ok(Some(counts));
            }
        }
        if !self.scanner.eat("{") {
            return Ok(None);
        }
        self.scanner.skip_blanks(nested);
        let min: u64 = self.scanner.number()?;
        let mut max = min;
        self.scanner.skip_blanks(nested);
        if self.scanner.eat(",") {
            self.scanner.skip_blanks(nested);
            max = if self.scanner.looking_at("}") { u64::MAX } else { self.scanner.number()? };
            self.scanner.skip_blanks(nested);
        }
        if min > MAX_REPEAT {
            return Err(self.scanner.error(&format!("more than {MAX_REPEAT} required repeats")));
        }
        if max < min {
            return Err(self.scanner.error("repeat range runs backwards"));
        }
        self.scanner.expect("}")?;
        Ok(Some((min as u16, (max <= MAX_REPEAT).then_some(max as u16))))
    }

    /// Repeats the element at `start`. Anything but a single plain operation moves into a rule
    /// first, so nested counts add to the program's size instead of multiplying it.
    fn repeat(&mut self, start: usize, min: u16, max: Option<u16>) -> Result<()> {
        let symbol = match self.unfinished[start..] {
            [] => return Err(self.scanner.error("nothing to repeat")),
            [Op { symbol, skip: 0, .. }] => symbol,
            _ => {
                let body = self.finish_sequence(start)?;
                Symbol::Call(self.new_rule(self.current_name, vec![body])?)
            }
        };
        self.unfinished.truncate(start);
        for _ in 0..min {
            self.emit(Op::once(symbol))?;
        }
        match max {
            None => self.emit(Op { symbol, loops: true, skip: 1 }),
            // Declining one optional copy declines the rest, which keeps the match unambiguous.
            Some(max) => (1..=max - min).rev().try_for_each(|skip| self.emit(Op { symbol, loops: false, skip })),
        }
    }

    fn emit(&mut self, op: Op) -> Result<()> {
        if self.program.ops.len() + self.unfinished.len() >= MAX_OPS {
            return Err(self.too_large());
        }
        self.unfinished.try_reserve(1)?;
        self.unfinished.push(op);
        Ok(())
    }

    /// Moves the unfinished operations from `start` on into the program, as one alternative.
    fn finish_sequence(&mut self, start: usize) -> Result<Address> {
        self.emit(Op::once(Symbol::Return))?;
        let address = self.program.ops.len() as Address;
        self.program.ops.try_reserve(self.unfinished.len() - start)?;
        self.program.ops.extend(self.unfinished.drain(start..));
        Ok(address)
    }

    fn add_class(&mut self, class: Class) -> u32 {
        self.program.classes.push(class);
        self.program.classes.len() as u32 - 1
    }

    /// The id of the rule called `name`, which has no alternatives until it is defined.
    fn named_rule(&mut self, name: &'a [u8]) -> Result<u32> {
        if let Some(&rule) = self.rule_ids.get(name) {
            return Ok(rule);
        }
        let rule = self.new_rule(name, Vec::new())?;
        self.rule_ids.insert(name, rule);
        Ok(rule)
    }

    fn new_rule(&mut self, name: &'a [u8], alternatives: Vec<Address>) -> Result<u32> {
        if self.names.len() == MAX_RULES {
            return Err(self.too_large());
        }
        self.names.push(name);
        self.program.rules.push(alternatives);
        Ok(self.names.len() as u32 - 1)
    }

    fn too_large(&self) -> Error {
        self.scanner.error(&format!("more than {MAX_RULES} rules or {MAX_OPS} elements"))
    }
}
