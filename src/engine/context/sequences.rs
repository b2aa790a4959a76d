//! Editing what a context remembers. Ranges are of positions.

use super::Context;
use crate::Pos;
use crate::batch::{MAX_SEQUENCES, SeqSet};
use hearth_base::{Result, ensure, err};
use std::ops::Range;

const EVERYTHING: Range<Pos> = 0..Pos::MAX;

impl Context {
    /// Whether the model keeps anything between decodes. An encoder alone does not.
    pub fn has_memory(&self) -> bool {
        self.capacity.cells > 0
    }

    /// Sequences are numbered below this. One stream can lend its cells to any number, even one that cannot decode.
    pub(super) fn sequence_limit(&self) -> usize {
        if self.memory.cells.is_shared() && self.memory.recurrent.is_none() {
            MAX_SEQUENCES
        } else {
            self.options.sequences
        }
    }

    pub(super) fn check_sequence(&self, seq: usize) -> Result<()> {
        let limit = self.sequence_limit();
        ensure!(seq < limit, "there is no sequence {seq}: the context has {limit}");
        Ok(())
    }

    /// The sequence's first and last position. A recurrent model reports only its last as both.
    pub fn span(&self, seq: usize) -> Option<(Pos, Pos)> {
        self.memory.span(seq)
    }

    /// The position at which the sequence continues.
    pub fn next_position(&self, seq: usize) -> Pos {
        self.span(seq).map_or(0, |(_, last)| last.saturating_add(1))
    }

    /// Forgets all sequences. With `wipe`, the stored numbers are overwritten too.
    pub fn clear(&mut self, wipe: bool) -> Result<()> {
        self.memory.clear();
        match Self::running(&self.model, &mut self.executor) {
            Ok((spec, executor)) if wipe => executor.wipe(spec),
            _ => Ok(()),
        }
    }

    /// Removes a range from one sequence or from all. Returns false, and changes nothing, if that would cut into a
    /// recurrent state.
    pub fn remove(&mut self, seq: Option<usize>, range: Range<Pos>) -> Result<bool> {
        seq.map_or(Ok(()), |seq| self.check_sequence(seq))?;
        let seqs = seq.map_or(0..MAX_SEQUENCES, |seq| seq..seq + 1);
        let possible = seqs.clone().all(|seq| self.memory.can_remove(seq, &range));
        seqs.filter(|_| possible).for_each(|seq| self.memory.remove(seq, &range));
        Ok(possible)
    }

    /// Copies a range of one sequence to another. In a unified cache the two share it and `to` keeps what it had;
    /// otherwise the copy replaces `to`.
    pub fn copy(&mut self, from: usize, to: usize, range: Range<Pos>) -> Result<()> {
        self.check_sequence(from)?;
        self.check_sequence(to)?;
        if from == to {
            return Ok(());
        }
        self.settle()?;
        let cells = &mut self.memory.cells;
        if cells.is_shared() {
            cells.share(from, to, &range);
        } else {
            cells.remove(to, &EVERYTHING);
            let sources: Vec<usize> = cells.of(from).filter(|&cell| range.contains(&cells.positions()[cell])).collect();
            let place = |cell: usize| Some((cell, cells.insert(cells.positions()[cell], SeqSet::of(to))?));
            let moves: Option<Vec<_>> = sources.into_iter().map(place).collect();
            let copied = moves.ok_or_else(|| err!("the cache is full")).and_then(|moves| {
                self.claim_memory()?;
                let (spec, executor) = Self::running(&self.model, &mut self.executor)?;
                executor.copy_cells(spec, &moves)
            });
            copied.inspect_err(|_| self.memory.cells.remove(to, &EVERYTHING))?;
        }
        if self.memory.recurrent.is_some() {
            Self::running(&self.model, &mut self.executor)?.1.copy_states(from, to);
            self.memory.set_recurrent(to, self.memory.recurrent_at(from));
        }
        if self.memory.encoded.of(to).next().is_none() {
            self.memory.encoded.share(from, to, &EVERYTHING);
        }
        Ok(())
    }

    /// Removes every sequence that shares cells with this one, which in a unified cache is all the others.
    pub fn keep(&mut self, seq: usize) -> Result<()> {
        self.check_sequence(seq)?;
        let shared = self.memory.cells.is_shared();
        (0..MAX_SEQUENCES)
            .filter(|&other| shared && other != seq)
            .for_each(|other| self.memory.remove(other, &EVERYTHING));
        Ok(())
    }

    /// Whether [`shift`](Self::shift) and [`divide`](Self::divide) work for this model.
    pub fn can_shift(&self) -> bool {
        self.has_memory() && self.model.spec().is_some_and(|spec| spec.ropes.iter().all(|rope| rope.sections.is_none()))
    }

    /// Moves a range by `delta`. Tokens that would fall below position 0 are removed.
    pub fn shift(&mut self, seq: usize, range: Range<Pos>, delta: Pos) -> Result<()> {
        self.reposition(seq, range, |pos| pos.saturating_add(delta))
    }

    /// Divides a range's positions, rounding down.
    pub fn divide(&mut self, seq: usize, range: Range<Pos>, divisor: Pos) -> Result<()> {
        ensure!(divisor > 0, "positions cannot be divided by {divisor}");
        self.reposition(seq, range, |pos| pos / divisor)
    }

    fn reposition(&mut self, seq: usize, range: Range<Pos>, moved: impl Fn(Pos) -> Pos) -> Result<()> {
        self.check_sequence(seq)?;
        ensure!(self.can_shift(), "this model's positions cannot be changed");
        self.memory.cells.reposition(seq, &range, moved);
        Ok(())
    }

    /// Rotates the keys of moved cells. It is put off until they are read, so that several moves round only once.
    pub(super) fn settle(&mut self) -> Result<()> {
        let (spec, executor) = Self::running(&self.model, &mut self.executor)?;
        // After a failure some keys are rotated and some are not, so none can be kept.
        executor.shift_keys(spec, &self.memory.cells.take_shifts()).inspect_err(|_| self.memory.clear())
    }
}
