//! A grammar as one flat array of operations.

use std::ops::{Range, RangeInclusive};

/// An index into [`Program::ops`].
pub(super) type Address = u32;

/// Where matching begins: a call of the root rule, followed by [`Symbol::Accept`].
pub(super) const START: Address = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Symbol {
    /// One code point.
    Char(u32),
    /// Any code point in this entry of [`Program::classes`].
    Chars(u32),
    /// Any whole token in this entry of [`Program::classes`].
    Tokens(u32),
    /// This entry of [`Program::rules`].
    Call(u32),
    /// The end of an alternative.
    Return,
    /// The end of the whole text.
    Accept,
}

#[derive(Clone, Copy)]
pub(super) struct Op {
    pub symbol: Symbol,
    /// Whether a match leads back to this operation instead of the following one.
    pub loops: bool,
    /// How far ahead matching may go on without consuming anything; 0 if it may not.
    pub skip: u16,
}

impl Op {
    pub fn once(symbol: Symbol) -> Self {
        Self { symbol, loops: false, skip: 0 }
    }
}

/// A set of code points or of token ids.
pub(super) struct Class {
    /// Sorted and disjoint.
    ranges: Vec<RangeInclusive<u32>>,
    negated: bool,
}

impl Class {
    pub fn new(mut listed: Vec<RangeInclusive<u32>>, negated: bool) -> Self {
        listed.retain(|range| !range.is_empty());
        listed.sort_unstable_by_key(|range| *range.start());
        listed.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        Self { ranges: listed, negated }
    }

    /// The values that the class names, whether to allow or to forbid them.
    pub fn listed(&self) -> &[RangeInclusive<u32>] {
        &self.ranges
    }

    /// The members less than `limit`, as ascending ranges.
    pub fn spans_below(&self, limit: u32) -> impl Iterator<Item = Range<u32>> {
        let edges = self.ranges.iter().flat_map(|range| [*range.start(), range.end().saturating_add(1)]);
        // The complement has the same edges, with one more at each end.
        let (before, after) = (self.negated.then_some(0), self.negated.then_some(limit));
        let mut edges = before.into_iter().chain(edges).chain(after).map(move |edge| edge.min(limit));
        std::iter::from_fn(move || Some(edges.next()?..edges.next()?))
    }

    pub fn contains(&self, value: u32) -> bool {
        self.admits(&(value..=value))
    }

    /// Whether a value known only to lie in `span` is let through. As in llama.cpp, a plain class
    /// needs one of them listed, and a negated class needs none listed.
    pub fn admits(&self, span: &RangeInclusive<u32>) -> bool {
        let first = self.ranges.partition_point(|range| range.end() < span.start());
        self.ranges.get(first).is_some_and(|range| range.start() <= span.end()) != self.negated
    }
}

#[derive(Default)]
pub(super) struct Program {
    pub ops: Vec<Op>,
    /// For each rule, where its alternatives start. Each runs up to a [`Symbol::Return`].
    pub rules: Vec<Vec<Address>>,
    pub classes: Vec<Class>,
}

impl Program {
    pub fn symbol(&self, at: Address) -> Symbol {
        self.ops[at as usize].symbol
    }

    /// Where matching goes on once the operation at `at` has matched.
    pub fn after(&self, at: Address) -> Address {
        at + u32::from(!self.ops[at as usize].loops)
    }

    /// Where matching may go on if the operation at `at` consumes nothing.
    pub fn skipping(&self, at: Address) -> Option<Address> {
        let skip = self.ops[at as usize].skip;
        (skip > 0).then(|| at + u32::from(skip))
    }

    /// `at`, and every later operation of its alternative that can be reached by skipping.
    pub fn leading(&self, at: Address) -> impl Iterator<Item = Address> {
        std::iter::successors(Some(at), |&at| self.skipping(at))
    }

    /// Whether nothing follows the operation at `at` in its alternative.
    pub fn is_tail(&self, at: Address) -> bool {
        self.symbol(self.after(at)) == Symbol::Return
    }

    /// Whether the operation at `at` takes a character known to lie in `span`.
    pub fn admits_char(&self, at: Address, span: &RangeInclusive<u32>) -> bool {
        match self.symbol(at) {
            Symbol::Char(code) => span.contains(&code),
            Symbol::Chars(class) => self.classes[class as usize].admits(span),
            _ => false,
        }
    }

    /// The tokens that the operation at `at` takes whole, if it is a token terminal.
    pub fn token_class(&self, at: Address) -> Option<&Class> {
        match self.symbol(at) {
            Symbol::Tokens(class) => Some(&self.classes[class as usize]),
            _ => None,
        }
    }

    /// The tokens that some terminal names. They never match as text.
    pub fn named_tokens(&self) -> Class {
        let mut seen = vec![false; self.classes.len()];
        let mut named = Vec::new();
        for &start in self.rules.iter().flatten() {
            for at in (start..).take_while(|&at| self.symbol(at) != Symbol::Return) {
                if let Symbol::Tokens(class) = self.symbol(at)
                    && !std::mem::replace(&mut seen[class as usize], true)
                {
                    named.extend_from_slice(self.classes[class as usize].listed());
                }
            }
        }
        Class::new(named, false)
    }
}
