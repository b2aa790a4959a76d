//! The list of tokens still in the running.

use std::ops::{Deref, DerefMut, Range};

use hearth_base::{Result, err};
use rustc_hash::FxHashMap;

use super::ranking;
use crate::Token;

/// A token with its logit and probability, laid out as `llama_token_data`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token.
    pub id: Token,
    /// Its score; negative infinity rules it out.
    pub logit: f32,
    /// Its probability, as of the last sampler that worked probabilities out.
    pub p: f32,
}

/// A shrinking window on the caller's array of candidates. It dereferences to the live part.
#[derive(Debug)]
pub struct Candidates<'a> {
    storage: &'a mut [Candidate],
    live: Range<usize>,
    /// The position of the chosen candidate within the live part.
    pub selected: Option<usize>,
    /// Whether the logits are taken to be in descending order.
    pub sorted: bool,
}

impl<'a> Candidates<'a> {
    /// A view of all of `storage`, unsorted and with nothing selected.
    pub fn new(storage: &'a mut [Candidate]) -> Self {
        Self { live: 0..storage.len(), storage, selected: None, sorted: false }
    }

    /// Refills `buffer` with one candidate per logit, in token order.
    pub fn from_logits(logits: &[f32], buffer: &'a mut Vec<Candidate>) -> Result<Self> {
        clear_with_room(buffer, logits.len())?;
        let numbered = logits.iter().enumerate();
        buffer.extend(numbered.map(|(id, &logit)| Candidate { id: id as Token, logit, p: 0.0 }));
        Ok(Self::new(buffer))
    }

    /// Where the live part starts in the original array.
    pub fn offset(&self) -> usize {
        self.live.start
    }

    /// The selected token, unless nothing was selected or everything had been ruled out.
    pub fn choice(&self) -> Result<Token> {
        match self.selected.and_then(|index| self.get(index)) {
            Some(chosen) if chosen.logit > f32::NEG_INFINITY => Ok(chosen.id),
            None if !self.is_empty() => {
                Err(err!("no token was selected: end the chain with a sampler such as greedy or dist"))
            }
            _ => Err(err!("no token can be sampled: every candidate was ruled out or is not a number")),
        }
    }

    /// Keeps at most the first `len` candidates.
    pub fn truncate(&mut self, len: usize) {
        self.live.end = self.live.start + len.min(self.len());
    }

    /// Drops the first `count` candidates.
    pub(super) fn skip(&mut self, count: usize) {
        self.live.start += count.min(self.len());
    }

    /// Keeps, in order, the candidates that pass `keep`.
    pub(super) fn retain(&mut self, keep: impl Fn(&Candidate) -> bool) {
        let list = &mut **self;
        let mut kept = 0;
        for index in 0..list.len() {
            if keep(&list[index]) {
                list[kept] = list[index];
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    /// Keeps the `count` highest logits, in descending order.
    pub(super) fn keep_best(&mut self, count: usize) {
        if !self.sorted {
            ranking::best_first(self, count);
            self.sorted = true;
        }
        self.truncate(count);
    }

    /// Puts the logits in descending order.
    pub(super) fn sort(&mut self) {
        self.keep_best(self.len());
    }

    /// The position of the first of the highest logits, ignoring NaN.
    pub(super) fn best(&self) -> Option<usize> {
        let mut best = (0, f32::NEG_INFINITY);
        for (index, candidate) in self.iter().enumerate() {
            if candidate.logit > best.1 {
                best = (index, candidate.logit);
            }
        }
        (!self.is_empty()).then_some(best.0)
    }

    /// The highest logit, trusting the `sorted` flag.
    pub(super) fn max_logit(&self) -> f32 {
        let index = if self.sorted { 0 } else { self.best().unwrap_or(0) };
        self.get(index).map_or(f32::NEG_INFINITY, |candidate| candidate.logit)
    }

    /// Sets each probability to its unnormalised softmax weight. A NaN logit weighs nothing.
    pub(super) fn exponentiate(&mut self) {
        let top = if self.sorted && !self.first_is_ruled_out() { 0 } else { self.best().unwrap_or(0) };
        let max = self.get(top).map_or(0.0, |candidate| candidate.logit);
        for candidate in self.iter_mut() {
            let logit = candidate.logit;
            candidate.p = if logit == f32::INFINITY {
                1.0
            } else if logit > f32::NEG_INFINITY {
                (logit - max).exp()
            } else {
                0.0
            };
        }
    }

    /// Scales the probabilities to sum to one.
    pub(super) fn normalize(&mut self) {
        let total: f32 = self.iter().map(|candidate| candidate.p).sum();
        self.iter_mut().for_each(|candidate| candidate.p /= total);
    }

    /// Sets the probabilities from the logits.
    pub(super) fn softmax(&mut self) {
        self.exponentiate();
        self.normalize();
    }

    /// [`softmax`](Self::softmax), with the likeliest candidate first.
    pub(super) fn sorted_softmax(&mut self) {
        self.sorted &= !self.first_is_ruled_out();
        self.sort();
        self.softmax();
    }

    /// A mask applied after sorting can rule out the first candidate and leave the flag set.
    fn first_is_ruled_out(&self) -> bool {
        self.first().is_some_and(|first| first.logit == f32::NEG_INFINITY || first.logit.is_nan())
    }

    /// The entropy of the probabilities, in nats.
    pub(super) fn entropy(&self) -> f32 {
        let possible = self.iter().filter(|candidate| candidate.p > 0.0);
        possible.fold(0.0, |entropy, candidate| entropy - candidate.p * candidate.p.ln())
    }

    /// Whether `token` still stands at the position given by its id.
    pub(super) fn is_in_place(&self, token: Token) -> bool {
        self.get(token as usize).is_some_and(|candidate| candidate.id == token)
    }

    /// Passes the logit of each candidate listed in `table`, and its entry, to `adjust`.
    /// While the list is in token order this costs only the size of the table.
    pub(super) fn adjust_listed<V>(&mut self, table: &FxHashMap<Token, V>, adjust: impl Fn(&mut f32, &V)) {
        if table.keys().all(|&token| self.is_in_place(token)) {
            for (&token, entry) in table {
                adjust(&mut self[token as usize].logit, entry);
            }
        } else {
            for candidate in self.iter_mut() {
                if let Some(entry) = table.get(&candidate.id) {
                    adjust(&mut candidate.logit, entry);
                }
            }
        }
        self.sorted = false;
    }
}

impl Deref for Candidates<'_> {
    type Target = [Candidate];

    fn deref(&self) -> &[Candidate] {
        &self.storage[self.live.clone()]
    }
}

impl DerefMut for Candidates<'_> {
    fn deref_mut(&mut self) -> &mut [Candidate] {
        &mut self.storage[self.live.clone()]
    }
}

/// Empties a scratch buffer and makes sure that `len` entries fit.
pub(super) fn clear_with_room<T>(buffer: &mut Vec<T>, len: usize) -> Result<()> {
    buffer.clear();
    buffer.try_reserve(len)?;
    Ok(())
}
