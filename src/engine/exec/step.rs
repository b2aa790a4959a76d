//! What the operations need to know about the tokens that pass through the layers together.

use crate::Pos;
use crate::batch::SeqSet;
use crate::model::spec::Scope;
use hearth_cpu::RopePairs;
use std::ops::Range;

/// Reused from step to step, so that it stops allocating.
#[derive(Default)]
pub struct Step {
    pub positions: Vec<Pos>,
    /// Where each token's keys and values go.
    pub cells: Vec<usize>,
    /// The tokens whose results are wanted, ascending.
    pub outputs: Vec<usize>,
    /// One for each [`Scope`] that the model uses.
    pub masks: [Mask; 3],
    /// One for each of the model's ropes.
    pub rotations: Vec<Rotation>,
    /// Only for recurrent models.
    pub runs: Vec<Run>,
    /// The position in each cell that the step can see; only for models with a position bias.
    pub cell_positions: Vec<Pos>,
    /// Whether this is generation, to which a sparsified model's thresholds and screen apply. The first token is not:
    /// attention leans on it for the whole sequence.
    pub generates: bool,
}

impl Step {
    pub fn tokens(&self) -> usize {
        self.positions.len()
    }

    pub fn mask(&self, scope: Scope) -> &Mask {
        &self.masks[scope as usize]
    }
}

/// For each token, `words` words with a bit per cell that it may see.
#[derive(Default)]
pub struct Mask {
    pub bits: Vec<u64>,
    pub words: usize,
}

/// For each token, a cosine and a sine for each of `len` pairs.
pub struct Rotation {
    pub table: Vec<[f32; 2]>,
    pub len: usize,
    pub pairs: RopePairs,
}

impl Default for Rotation {
    fn default() -> Self {
        Self { table: Vec::new(), len: 0, pairs: RopePairs::Adjacent }
    }
}

/// Consecutive tokens of the same sequences.
pub struct Run {
    pub tokens: Range<usize>,
    pub seqs: SeqSet,
    /// The sequences start here, from an empty state.
    pub fresh: bool,
}
