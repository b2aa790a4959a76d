//! Dense matrix products, shared among a team.

use crate::simd::weights::{FEW_TOKENS, Kernels, Rows};
use crate::workspace::{Multiplier, Workspace};
use hearth_base::quant::Matrix;
use hearth_base::sys::parts::{Chain, Tiles};
use hearth_base::sys::pool::Team;

/// The most tokens that a task takes, so that its inputs and sums stay in the L2 cache.
const TASK_TOKENS: usize = 256;
/// The matrices that share a barrier.
const FUSED: usize = 4;

/// A matrix and the place for its results: `weights.rows` values for each token.
pub struct Product<'a> {
    pub weights: Matrix<'a>,
    pub out: &'a mut [f32],
}

/// Multiplies each row of `x` by several matrices of the same width, whose types may differ.
pub fn matmul(team: &Team<'_>, workspace: &mut Workspace, x: &[f32], products: &mut [Product<'_>]) {
    workspace.multiplier.matmul(team, x, products);
}

impl Multiplier {
    pub(crate) fn matmul(&mut self, team: &Team<'_>, x: &[f32], products: &mut [Product<'_>]) {
        let Some(cols) = products.first().map(|product| product.weights.cols) else { return };
        let kernels = self.kernels;
        let (input, workers) = self.prepare(team, x, cols, products.iter().map(|product| product.weights));
        for products in products.chunks_mut(FUSED) {
            let matrices: [_; FUSED] = std::array::from_fn(|set| products[set.min(products.len() - 1)].weights);
            let all_rows = products.iter().map(|product| product.weights.rows).sum();
            let (task_tokens, task_rows) = task_shape(team, kernels, input.tokens, all_rows, matrices[0].row_bytes());
            let mut products = products.iter_mut();
            let tiles: [_; FUSED] = std::array::from_fn(|_| match products.next() {
                Some(Product { weights, out }) => {
                    Tiles::new(&mut out[..input.tokens * weights.rows], weights.rows, task_tokens, task_rows)
                }
                None => Tiles::new(&mut [], 0, 1, 1),
            });
            team.each_with(Chain(tiles), workers, |_, (set, mut tile), worker| {
                let (rows, sums) = (Rows::all(matrices[set].slice_rows(tile.cols())), &mut worker.sums[0]);
                kernels.multiply(rows, input.slice(tile.rows()), &mut worker.scratch, sums);
                for (position, token) in tile.rows().enumerate() {
                    tile.row(token).copy_from_slice(sums.token(position));
                }
            });
        }
    }
}

/// The tokens and rows of a task. The team's size may shape the rows, on which no result depends, but not the tokens.
pub(crate) fn task_shape(
    team: &Team<'_>,
    kernels: &Kernels,
    tokens: usize,
    rows: usize,
    row_bytes: usize,
) -> (usize, usize) {
    // Twelve suits the tiles of both integer and float weights.
    let task_tokens = tokens.div_ceil(tokens.div_ceil(TASK_TOKENS).max(1)).next_multiple_of(12);
    let unit = kernels.tile_rows();
    let (least, most) = match tokens {
        // Long streams for the prefetchers, yet short enough that the threads finish together.
        ..=FEW_TOKENS => (16_000 / row_bytes, 300_000 / row_bytes),
        _ => (unit, 64),
    };
    let tasks = rows.div_ceil(most.max(unit)).next_multiple_of(team.size()).max(1);
    (task_tokens, rows.div_ceil(tasks).max(least).max(1).next_multiple_of(unit))
}
