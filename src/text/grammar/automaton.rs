//! A deterministic machine for a program, built only as far as it is used.
//!
//! A state is the set of terminals that may match next, each with the callers it returns to. The
//! first time a state meets a character, the successor is worked out much as an Earley parser
//! would; after that it is one table lookup.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use hearth_base::sys::ensure_room;
use hearth_base::{Error, err};
use rustc_hash::{FxHashMap, FxHashSet};

use super::alphabet::Alphabet;
use super::items::{EMPTY, Item, ItemSets, SetId};
use super::program::{Class, Program, START, Symbol};

pub(super) type State = SetId;

/// The state that no text leaves.
pub(super) const DEAD: State = EMPTY;

const UNKNOWN: State = State::MAX;

/// Transitions on the lowest runs of the alphabet, which cover ASCII, are a table row per state.
const MAX_ROW: usize = 160;

/// How many steps one request may take. Each step stores at most a few words.
const WORK_LIMIT: usize = 1 << 24;

/// Why a request was given up.
pub(super) enum Overrun {
    /// It ran past [`WORK_LIMIT`].
    Work,
    Memory,
}

impl From<Overrun> for Error {
    fn from(overrun: Overrun) -> Self {
        match overrun {
            Overrun::Work => err!("grammar is too ambiguous: one token needs over {WORK_LIMIT} steps"),
            Overrun::Memory => err!("out of memory while matching the grammar"),
        }
    }
}

pub(super) type Bounded<T> = Result<T, Overrun>;

pub(super) struct Automaton {
    program: Arc<Program>,
    alphabet: Arc<Alphabet>,
    states: ItemSets,
    callers: ItemSets,
    row_len: usize,
    rows: Vec<State>,
    beyond_rows: FxHashMap<(State, usize), State>,
    work: usize,
    /// The size up to which there is known to be room to grow.
    room: usize,
    scratch: Scratch,
}

/// Buffers for building one state.
#[derive(Default)]
struct Scratch {
    /// Items that have just matched something and are yet to be followed.
    advanced: Vec<Item>,
    followed: FxHashSet<Item>,
    /// Calls yet to be entered, lowest callee first.
    calls: BinaryHeap<Reverse<(u32, Item)>>,
    returns: Vec<Item>,
    terminals: Vec<Item>,
}

impl Scratch {
    fn bytes(&self) -> usize {
        let items = self.advanced.len() + self.followed.len() + self.calls.len() + self.returns.len();
        2 * size_of::<Item>() * (items + self.terminals.len())
    }

    /// Files an item that stands before a call or a terminal.
    fn reach(&mut self, symbol: Symbol, item: Item) {
        match symbol {
            Symbol::Call(rule) => self.calls.push(Reverse((rule, item))),
            _ => self.terminals.push(item),
        }
    }
}

impl Automaton {
    pub fn new(program: Program) -> Self {
        let alphabet = Alphabet::of(&program);
        Self::blank(Arc::new(program), Arc::new(alphabet))
    }

    fn blank(program: Arc<Program>, alphabet: Arc<Alphabet>) -> Self {
        let row_len = alphabet.run_count().min(MAX_ROW);
        Self {
            program,
            alphabet,
            states: ItemSets::new(),
            callers: ItemSets::new(),
            row_len,
            rows: vec![DEAD; row_len],
            beyond_rows: FxHashMap::default(),
            work: 0,
            room: 0,
            scratch: Scratch::default(),
        }
    }

    /// A new machine that knows only `states`, and their numbers in it.
    pub fn keeping<const N: usize>(&self, states: [State; N]) -> (Self, [State; N]) {
        let mut fresh = Self::blank(self.program.clone(), self.alphabet.clone());
        let states = states.map(|state| {
            fresh.scratch.terminals = self.callers.export(self.states.get(state), &mut fresh.callers);
            fresh.intern_state()
        });
        (fresh, states)
    }

    /// Roughly the memory that the states found so far hold.
    pub fn bytes(&self) -> usize {
        let beyond_rows = self.beyond_rows.len() * size_of::<((State, usize), State)>();
        self.states.bytes() + self.callers.bytes() + size_of_val(&*self.rows) + beyond_rows
    }

    /// Starts counting towards [`WORK_LIMIT`] afresh.
    pub fn begin_request(&mut self) {
        self.work = 0;
    }

    /// Counts `steps` towards [`WORK_LIMIT`], and looks for more room whenever the machine has doubled.
    pub fn spend(&mut self, steps: usize) -> Bounded<()> {
        self.work += steps;
        let size = self.bytes() + self.scratch.bytes();
        let overrun = if self.work > WORK_LIMIT {
            Overrun::Work
        } else if size <= self.room {
            return Ok(());
        } else if ensure_room(3 * size).is_ok() {
            self.room = 2 * size;
            return Ok(());
        } else {
            Overrun::Memory
        };
        self.scratch = Scratch::default();
        Err(overrun)
    }

    /// The state before any text.
    pub fn start(&mut self) -> Bounded<State> {
        self.scratch.advanced.push(Item { at: START, callers: EMPTY });
        self.settle()
    }

    /// Whether the text may end in `state`.
    pub fn is_complete(&self, state: State) -> bool {
        self.states.get(state).iter().any(|item| self.program.symbol(item.at) == Symbol::Accept)
    }

    /// Whether `state` takes a character known to lie in `span`.
    pub fn admits(&mut self, state: State, span: &RangeInclusive<u32>) -> Bounded<bool> {
        let items = self.states.get(state);
        let found = items.iter().position(|item| self.program.admits_char(item.at, span));
        self.spend(found.unwrap_or(items.len()) / 8)?;
        Ok(found.is_some())
    }

    /// The token terminals that `state` waits for.
    pub fn token_classes(&self, state: State) -> impl Iterator<Item = &Class> {
        self.states.get(state).iter().filter_map(|item| self.program.token_class(item.at))
    }

    /// The state after the character `code`.
    #[inline]
    pub fn step(&mut self, state: State, code: u32) -> Bounded<State> {
        let run = self.alphabet.run_of(code);
        let known = if run < self.row_len {
            self.rows[state as usize * self.row_len + run]
        } else {
            self.beyond_rows.get(&(state, run)).copied().unwrap_or(UNKNOWN)
        };
        if known == UNKNOWN { self.learn_step(state, code, run) } else { Ok(known) }
    }

    #[cold]
    fn learn_step(&mut self, state: State, code: u32, run: usize) -> Bounded<State> {
        let items = self.states.get(state);
        let matching = items.iter().filter(|item| self.program.admits_char(item.at, &(code..=code)));
        self.scratch.advanced.extend(matching.map(|item| Item { at: self.program.after(item.at), ..*item }));
        self.spend(items.len() / 8 + 1)?;
        let next = self.settle()?;
        if run < self.row_len {
            self.rows[state as usize * self.row_len + run] = next;
        } else {
            self.beyond_rows.insert((state, run), next);
        }
        Ok(next)
    }

    /// The part of `state` that waits for characters, as a state of its own.
    pub fn awaiting_chars(&mut self, state: State) -> State {
        let is_char = |at| matches!(self.program.symbol(at), Symbol::Char(_) | Symbol::Chars(_));
        self.scratch.terminals.extend(self.states.get(state).iter().filter(|item| is_char(item.at)));
        self.intern_state()
    }

    /// `as_text`, the state reached by reading `token` as characters, joined with wherever the
    /// token terminals of `state` lead.
    pub fn step_token(&mut self, state: State, token: u32, as_text: State) -> Bounded<State> {
        for item in self.states.get(state) {
            if self.program.token_class(item.at).is_some_and(|class| class.contains(token)) {
                self.scratch.advanced.push(Item { at: self.program.after(item.at), ..*item });
            }
        }
        if self.scratch.advanced.is_empty() {
            return Ok(as_text);
        }
        self.scratch.terminals.extend_from_slice(self.states.get(as_text));
        self.settle()
    }

    /// Follows the advanced items to all the terminals they can reach, which form the result.
    fn settle(&mut self) -> Bounded<State> {
        if self.scratch.advanced.is_empty() {
            return Ok(DEAD);
        }
        self.leave_rules()?;
        while let Some(&Reverse((rule, _))) = self.scratch.calls.peek() {
            self.enter_rule(rule)?;
        }
        let known = self.states.count();
        let state = self.intern_state();
        self.spend((self.states.count() - known) * self.row_len)?;
        Ok(state)
    }

    /// Moves the advanced items on within their rules, and out of the rules that they finish.
    fn leave_rules(&mut self) -> Bounded<()> {
        self.scratch.followed.clear();
        while let Some(item) = self.scratch.advanced.pop() {
            self.spend(1)?;
            let scratch = &mut self.scratch;
            if !scratch.followed.insert(item) {
                continue;
            }
            match self.program.symbol(item.at) {
                Symbol::Return => scratch.advanced.extend_from_slice(self.callers.get(item.callers)),
                symbol => {
                    scratch.reach(symbol, item);
                    scratch.advanced.extend(self.program.skipping(item.at).map(|at| Item { at, ..item }));
                }
            }
        }
        Ok(())
    }

    /// Starts `rule` once on behalf of all its callers. Only lower rules lead to it, and those are
    /// done. An empty match needs no return: calls of such rules can be skipped.
    fn enter_rule(&mut self, rule: u32) -> Bounded<()> {
        self.scratch.returns.clear();
        while let Some(&Reverse((callee, call))) = self.scratch.calls.peek()
            && callee == rule
        {
            self.scratch.calls.pop();
            // A tail call hands its own callers on, so that right recursion finds old states again.
            let own = [Item { at: self.program.after(call.at), ..call }];
            let returns = if self.program.is_tail(call.at) { self.callers.get(call.callers) } else { &own };
            self.scratch.returns.extend_from_slice(returns);
            self.spend(returns.len())?;
        }
        let callers = self.callers.intern(&mut self.scratch.returns);
        let mut steps = 0;
        for at in self.program.rules[rule as usize].iter().flat_map(|&start| self.program.leading(start)) {
            let symbol = self.program.symbol(at);
            if symbol != Symbol::Return && symbol != Symbol::Call(rule) {
                self.scratch.reach(symbol, Item { at, callers });
            }
            steps += 1;
        }
        self.spend(steps)
    }

    fn intern_state(&mut self) -> State {
        let state = self.states.intern(&mut self.scratch.terminals);
        self.scratch.terminals.clear();
        self.rows.resize(self.states.count() * self.row_len, UNKNOWN);
        state
    }
}
