//! Bookkeeping for what a context remembers. The remembered numbers themselves live in the executor.

mod cells;

pub use cells::{Cells, Sight};

use crate::Pos;
use std::ops::Range;

pub struct Memory {
    /// The sequences' tokens.
    pub cells: Cells,
    /// The tokens of the last encoded batch.
    pub encoded: Cells,
    /// For a recurrent model, the last position that each sequence's state has taken in.
    pub recurrent: Option<Vec<Option<Pos>>>,
}

impl Memory {
    /// The first and last position from which the sequence can be continued or cut.
    pub fn span(&self, seq: usize) -> Option<(Pos, Pos)> {
        let stored = self.cells.span(seq);
        let Some(recurrent) = &self.recurrent else { return stored };
        let at = (*recurrent.get(seq)?)?;
        Some(stored.map_or((at, at), |(first, last)| (first.max(at), last.min(at))))
    }

    pub fn clear(&mut self) {
        self.cells.clear();
        self.recurrent.iter_mut().for_each(|positions| positions.fill(None));
    }

    /// Whether a range can be removed. A recurrent state cannot forget only its latest tokens.
    pub fn can_remove(&self, seq: usize, range: &Range<Pos>) -> bool {
        range.start <= 0 || !self.recurrent_at(seq).is_some_and(|at| range.contains(&at))
    }

    pub fn remove(&mut self, seq: usize, range: &Range<Pos>) {
        if self.recurrent_at(seq).is_some_and(|at| range.contains(&at)) {
            self.set_recurrent(seq, None);
        }
        self.cells.remove(seq, range);
    }

    pub fn recurrent_at(&self, seq: usize) -> Option<Pos> {
        *self.recurrent.as_ref()?.get(seq)?
    }

    pub fn set_recurrent(&mut self, seq: usize, pos: Option<Pos>) {
        if let Some(slot) = self.recurrent.as_mut().and_then(|positions| positions.get_mut(seq)) {
            *slot = pos;
        }
    }
}
