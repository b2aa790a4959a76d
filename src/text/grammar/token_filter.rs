//! Lifts the automaton from characters to tokens, and remembers each position's allowed tokens.

use std::sync::Arc;

use hearth_base::sys::{ensure_room, try_filled};
use hearth_base::{Result, ensure, err};
use rustc_hash::FxHashMap;

use super::automaton::{Automaton, Bounded, DEAD, State};
use super::program::{Class, Program};
use super::utf8::{Decoded, Partial};
use crate::Token;
use crate::vocab::Vocab;

/// How much may be remembered, beyond twice what the current parse needs, before starting over.
const CACHE_BYTES: usize = 32 << 20;
/// The most that the current parse may need.
const MAX_PARSE_BYTES: usize = 128 << 20;

/// A set of tokens, one bit each.
pub struct TokenMask {
    words: Vec<u64>,
}

impl TokenMask {
    /// Whether `token` is in the set; ids outside the vocabulary never are.
    #[inline]
    pub fn contains(&self, token: Token) -> bool {
        let index = token as u32 as usize;
        self.words.get(index / 64).is_some_and(|word| word >> (index % 64) & 1 == 1)
    }

    fn set(&mut self, token: Token, present: bool) {
        let (word, bit) = (&mut self.words[token as usize / 64], token as usize % 64);
        *word = *word & !(1 << bit) | u64::from(present) << bit;
    }
}

/// How far a text has come.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Position {
    state: State,
    partial: Partial,
}

impl Position {
    fn between_chars(state: State) -> Self {
        Self { state, partial: Partial::default() }
    }
}

pub(super) struct TokenFilter {
    vocab: Arc<Vocab>,
    automaton: Automaton,
    start: State,
    /// Tokens that only token terminals match.
    named: Arc<Class>,
    masks: FxHashMap<Position, Arc<TokenMask>>,
    byte_limit: usize,
}

impl TokenFilter {
    pub fn new(vocab: Arc<Vocab>, program: Program) -> Result<Self> {
        let named = Arc::new(program.named_tokens());
        let mut automaton = Automaton::new(program);
        let start = automaton.start()?;
        if start == DEAD {
            return Err(err!("grammar is left-recursive: its root only calls itself"));
        }
        Ok(Self::around(vocab, automaton, start, named))
    }

    fn around(vocab: Arc<Vocab>, automaton: Automaton, start: State, named: Arc<Class>) -> Self {
        let byte_limit = CACHE_BYTES + 2 * automaton.bytes();
        Self { vocab, automaton, start, named, masks: FxHashMap::default(), byte_limit }
    }

    pub fn start(&self) -> Position {
        Position::between_chars(self.start)
    }

    /// If this filter has grown too large, a fresh one and the equal of `position` in it.
    pub fn successor(&self, position: Position) -> Result<Option<(Self, Position)>> {
        let mask_bytes = self.masks.len() * self.vocab.len().div_ceil(8);
        if self.automaton.bytes() + mask_bytes <= self.byte_limit {
            return Ok(None);
        }
        ensure_room(2 * self.automaton.bytes())?;
        let (automaton, [start, state]) = self.automaton.keeping([self.start, position.state]);
        ensure!(
            automaton.bytes() <= MAX_PARSE_BYTES,
            "grammar is too ambiguous: the parse needs over {MAX_PARSE_BYTES} bytes"
        );
        let fresh = Self::around(self.vocab.clone(), automaton, start, self.named.clone());
        Ok(Some((fresh, Position { state, ..position })))
    }

    pub fn is_complete(&self, position: Position) -> bool {
        self.automaton.is_complete(position.state)
    }

    /// Whether `token` may follow `position`. [`Self::mask`] gives the same answers in bulk.
    pub fn allows(&mut self, position: Position, token: Token) -> Bounded<bool> {
        self.automaton.begin_request();
        let vocab = self.vocab.clone();
        let Some(piece) = vocab.piece(token) else {
            return Ok(false);
        };
        if vocab.is_eog(token) {
            return Ok(self.is_complete(position));
        }
        if self.automaton.token_classes(position.state).any(|class| class.contains(token as u32))
            && self.may_match_whole(position, token)
        {
            return Ok(true);
        }
        if piece.is_empty() || self.named.contains(token as u32) {
            return Ok(false);
        }
        match self.read(position, piece)? {
            Some(end) => self.may_pause(end),
            None => Ok(false),
        }
    }

    /// All the tokens that may follow `position`.
    pub fn mask(&mut self, position: Position) -> Result<Arc<TokenMask>> {
        if let Some(mask) = self.masks.get(&position) {
            return Ok(mask.clone());
        }
        self.automaton.begin_request();
        let vocab = self.vocab.clone();
        let mut mask = TokenMask { words: try_filled(vocab.len().div_ceil(64), 0)? };
        self.mark_text_matches(&vocab, position, &mut mask)?;
        self.mark_token_terminals(position, &mut mask)?;
        let is_complete = self.is_complete(position);
        vocab.eog_tokens().iter().for_each(|&token| mask.set(token, is_complete));
        let mask = Arc::new(mask);
        self.masks.insert(position, mask.clone());
        Ok(mask)
    }

    /// The position after `token`, spelled `piece`, unless the grammar has no place for it.
    pub fn advance(&mut self, from: Position, token: Token, piece: &[u8]) -> Bounded<Option<Position>> {
        self.automaton.begin_request();
        let Some(partial) = from.partial.after(piece) else {
            return Ok(None);
        };
        let mut as_text = DEAD;
        if !self.named.contains(token as u32) {
            as_text = self.read(from, piece)?.map_or(DEAD, |end| end.state);
            if !from.partial.completed_by(piece) {
                as_text = self.automaton.awaiting_chars(as_text);
            }
        }
        let state = self.automaton.step_token(from.state, token as u32, as_text)?;
        Ok((state != DEAD).then_some(Position { state, partial }))
    }

    /// Walks the vocabulary's prefix tree, leaving out each subtree whose prefix fails.
    fn mark_text_matches(&mut self, vocab: &Vocab, from: Position, mask: &mut TokenMask) -> Result<()> {
        let tree = vocab.piece_tree()?;
        let mut path = try_filled(tree.height() + 1, from)?;
        let mut index = 0;
        while let Some(node) = tree.nodes().get(index) {
            let depth = node.depth as usize;
            let Some(position) = self.read_byte(path[depth], node.byte)? else {
                index = node.subtree_end as usize;
                continue;
            };
            if let Some(token) = node.token() {
                mask.set(token, self.may_pause(position)?);
            }
            path[depth + 1] = position;
            index += 1;
        }
        Ok(())
    }

    /// Withdraws the named tokens from the text matches, then adds what token terminals take.
    fn mark_token_terminals(&mut self, from: Position, mask: &mut TokenMask) -> Bounded<()> {
        let count = self.vocab.len() as u32;
        for id in self.named.spans_below(count).flatten() {
            mask.set(id as Token, false);
        }
        let spans = self.automaton.token_classes(from.state).flat_map(|class| class.spans_below(count));
        let members: usize = spans.map(|span| span.len() + 1).sum();
        self.automaton.spend(members / 8)?;
        for class in self.automaton.token_classes(from.state) {
            for token in class.spans_below(count).flatten().map(|id| id as Token) {
                if !mask.contains(token) && self.may_match_whole(from, token) {
                    mask.set(token, true);
                }
            }
        }
        Ok(())
    }

    /// Even a token terminal takes only a token that has text and keeps the output valid UTF-8.
    fn may_match_whole(&self, from: Position, token: Token) -> bool {
        let piece = self.vocab.piece(token).unwrap_or_default();
        !piece.is_empty() && from.partial.after(piece).is_some()
    }

    /// Whether a token may end at `position`: inside a character, that character must be wanted.
    #[inline]
    fn may_pause(&mut self, position: Position) -> Bounded<bool> {
        if position.partial.is_empty() {
            return Ok(true);
        }
        match position.partial.completions() {
            Some(span) => self.automaton.admits(position.state, &span),
            None => Ok(false),
        }
    }

    fn read(&mut self, mut position: Position, bytes: &[u8]) -> Bounded<Option<Position>> {
        for &byte in bytes {
            match self.read_byte(position, byte)? {
                Some(next) => position = next,
                None => return Ok(None),
            }
        }
        Ok(Some(position))
    }

    #[inline]
    fn read_byte(&mut self, from: Position, byte: u8) -> Bounded<Option<Position>> {
        Ok(match from.partial.push(byte) {
            Decoded::Char(code) => {
                let state = self.automaton.step(from.state, code)?;
                (state != DEAD).then_some(Position::between_chars(state))
            }
            Decoded::Partial(partial) => Some(Position { partial, ..from }),
            Decoded::Invalid => None,
        })
    }
}
