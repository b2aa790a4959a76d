//! Tells when a growing text is worth searching for trigger patterns, reading each byte once.
//!
//! A search starts from the beginning of the text, so one for every token would take quadratic time. The sieve runs the
//! patterns as an automaton that carries on where it stopped. What an automaton cannot check is taken to hold, so the
//! sieve passes every text that has a match, and some that have none.

use fancy_regex::{Assertion, Expr};
use hearth_base::{Result, err};
use regex_automata::nfa::thompson::{NFA, State, WhichCaptures};
use regex_automata::util::look::Look;
use regex_automata::util::primitives::StateID;

#[derive(Clone)]
pub(super) struct Sieve {
    automaton: NFA,
    /// Where the last byte led.
    states: Vec<StateID>,
    /// Those states, and all that follow from them without a byte.
    reached: StateSet,
    at_start: bool,
    open: bool,
}

impl Sieve {
    /// `patterns` are in `fancy_regex`'s syntax. Fails rather than build an automaton of over `room` bytes.
    pub fn new<'a>(patterns: impl Iterator<Item = &'a str>, room: usize) -> Result<Self> {
        let patterns = patterns.map(loosened).collect::<Result<Vec<_>>>()?;
        let automaton = NFA::compiler()
            .configure(NFA::config().which_captures(WhichCaptures::None).nfa_size_limit(Some(room)))
            .build_many(&patterns)
            .map_err(|error| err!("grammar trigger pattern: {error}"))?;
        let reached = StateSet { list: Vec::new(), holds: vec![false; automaton.states().len()] };
        Ok(Self { states: vec![automaton.start_unanchored()], automaton, reached, at_start: true, open: false })
    }

    pub fn reset(&mut self) {
        self.states.clear();
        self.states.push(self.automaton.start_unanchored());
        (self.at_start, self.open) = (true, false);
    }

    /// Passes everything until a reset.
    pub fn open(&mut self) {
        self.open = true;
    }

    /// Whether the text may have a match, now that `more` follows it.
    pub fn passes(&mut self, more: &str) -> bool {
        for byte in more.bytes() {
            // A match that does not need the text to end stays one.
            self.open = self.open || self.spread(false);
            if self.open {
                break;
            }
            self.read(byte);
        }
        self.open || self.spread(true)
    }

    /// Fills `reached`, and tells whether it has a match.
    fn spread(&mut self, at_end: bool) -> bool {
        let Self { automaton, states, reached, at_start, .. } = self;
        reached.clear();
        reached.add(states);
        let mut done = 0;
        while let Some(&state) = reached.list.get(done) {
            done += 1;
            match automaton.state(state) {
                State::Match { .. } => return true,
                State::Union { alternates } => reached.add(alternates),
                &State::BinaryUnion { alt1, alt2 } => reached.add(&[alt1, alt2]),
                &State::Look { look: Look::Start, next } if *at_start => reached.add(&[next]),
                &State::Look { look: Look::End, next } if at_end => reached.add(&[next]),
                _ => {}
            }
        }
        false
    }

    fn read(&mut self, byte: u8) {
        self.at_start = false;
        self.states.clear();
        self.states.extend(self.reached.list.iter().filter_map(|&state| match self.automaton.state(state) {
            State::ByteRange { trans } => trans.matches_byte(byte).then_some(trans.next),
            State::Sparse(ranges) => ranges.matches_byte(byte),
            State::Dense(table) => table.matches_byte(byte),
            _ => None,
        }));
    }
}

#[derive(Clone)]
struct StateSet {
    list: Vec<StateID>,
    holds: Vec<bool>,
}

impl StateSet {
    fn add(&mut self, states: &[StateID]) {
        self.list.extend(states.iter().filter(|state| !std::mem::replace(&mut self.holds[state.as_usize()], true)));
    }

    fn clear(&mut self) {
        self.list.drain(..).for_each(|state| self.holds[state.as_usize()] = false);
    }
}

/// A regular expression in the strict sense that matches whatever `pattern` does, with no assertion but `^` and `$`.
fn loosened(pattern: &str) -> Result<String> {
    let mut tree = Expr::parse_tree(pattern).map_err(|error| err!("grammar trigger pattern: {error}"))?;
    loosen(&mut tree.expr);
    let mut text = String::new();
    tree.expr.to_str(&mut text, 0);
    Ok(text)
}

/// Recurses as deep as groups nest, which `pattern` limits.
fn loosen(expr: &mut Expr) {
    match expr {
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => {}
        Expr::Assertion(Assertion::StartText | Assertion::EndText) => {}
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter_mut().for_each(loosen),
        Expr::Group(child) | Expr::Repeat { child, .. } => loosen(child),
        // A possessive repeat.
        Expr::AtomicGroup(child) => {
            loosen(child);
            *expr = std::mem::replace(&mut **child, Expr::Empty);
        }
        // Unlike `Empty`, this prints in brackets when a repeat applies to it.
        Expr::Assertion(_) | Expr::LookAround(..) => *expr = Expr::Concat(Vec::new()),
        _ => {
            let child = Box::new(Expr::Any { newline: true });
            *expr = Expr::Repeat { child, lo: 0, hi: usize::MAX, greedy: true };
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::super::pattern::{Haystack, Patterns};

    const PLAIN: &[&str] = &["a", "b", " ", "é", ".", "[^a]", r"\w", "ab", "^", "$", ""];
    const HARD: &[&str] = &[r"\b", r"\B", "(?=ab)", "(?!a)", "(?<=b)", "(?!b$)", r"(.)\1", "a*+", "(?:ab)?+"];

    fn random_pattern(rng: &mut Rng, atoms: &[&str], depth: usize) -> String {
        let Some(depth) = depth.checked_sub(1) else { return atoms[rng.usize(..atoms.len())].into() };
        let [first, second] = [(); 2].map(|()| random_pattern(rng, atoms, depth));
        match rng.u8(..5) {
            0 => format!("({first}|{second})"),
            1 => format!("({first}){}{second}", ["*", "+?", "?", "{2}", "{1,3}"][rng.usize(..5)]),
            _ => first + &second,
        }
    }

    #[test]
    fn passes_every_match_and_for_plain_patterns_nothing_else() {
        let (mut rng, all) = (Rng::with_seed(1), [PLAIN, HARD].concat());
        let mut outcomes = [0; 2];
        for round in 0..600 {
            let plain = round % 2 == 0;
            let sources = [2, 3].map(|depth| random_pattern(&mut rng, if plain { PLAIN } else { &all }, depth));
            let Ok(patterns) = Patterns::new(&sources.each_ref().map(String::as_bytes)) else { continue };
            let mut sieve = patterns.sieve();
            for _ in 0..4 {
                let mut text = Haystack::default();
                for _ in 0..6 {
                    let piece: Vec<u8> = (0..rng.usize(..4)).map(|_| "aab é\n".as_bytes()[rng.usize(..7)]).collect();
                    let passed = sieve.passes(text.extend(&piece).unwrap());
                    let found = patterns.find(&text).unwrap().is_some();
                    assert!(passed == found || passed && !plain, "{sources:?} in {text:?}");
                    outcomes[usize::from(passed)] += 1;
                }
                sieve.reset();
            }
        }
        assert!(outcomes.iter().all(|&count| count > 2000), "{outcomes:?}");
    }

    #[test]
    fn it_is_built_within_its_room() {
        let fits = |pattern| super::Sieve::new([pattern].into_iter(), 4096).is_ok();
        assert!(fits("a{10}") && !fits("a{4000000000}"));
    }

    #[test]
    fn a_look_around_opens_it_only_where_the_rest_matches() {
        let mut sieve = Patterns::new(&[b">>>(?!all)"]).unwrap().sieve();
        assert_eq!(["a >> b >", ">", ">all", " more"].map(|more| sieve.passes(more)), [false, false, true, true]);
    }
}
