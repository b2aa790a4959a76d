//! Watching a forward pass, for the tools that calibrate and profile a model.

use crate::model::Weight;
use crate::model::spec::SparseFfn;
use hearth_base::sys::pool::Team;
use hearth_cpu::Selection;

/// Sees what the CPU computes, step by step; layers on a GPU pass it by. Activations have a row for each token.
pub trait Observer: Send {
    /// A matrix is about to multiply `rows`. A change to them reaches that matrix alone.
    fn input(&mut self, _team: &Team<'_>, _weight: &Weight, _rows: &mut [f32]) {}

    /// A sparse FFN is about to compute these neurons for `rows`.
    fn neurons(&mut self, _team: &Team<'_>, _layer: usize, _ffn: &SparseFfn, _rows: &[f32], _selection: &Selection) {}

    /// A token is about to use an expert.
    fn expert(&mut self, _layer: usize, _expert: usize) {}
}
