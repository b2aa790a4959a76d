//! A look ahead at which neurons will fire, for callers that fetch rows on demand.

use crate::simd::weights::Rows;
use crate::workspace::{Worker, Workspace};
use hearth_base::quant::Matrix;
use hearth_base::sys::parts::Chunks;
use hearth_base::sys::pool::Team;

const TASK_ROWS: usize = 64;

/// Writes the products of one token with the listed `rows`, bit for bit as [`sparse_ffn`](super::sparse_ffn) has them.
pub fn row_products(
    team: &Team<'_>,
    workspace: &mut Workspace,
    matrix: Matrix<'_>,
    rows: &[u32],
    x: &[f32],
    out: &mut [f32],
) {
    let kernels = workspace.multiplier.kernels;
    let (input, workers) = workspace.multiplier.prepare(team, x, matrix.cols, [matrix].into_iter());
    team.each_with(Chunks::new(&mut out[..rows.len()], TASK_ROWS), workers, |task, out, worker| {
        let Worker { scratch, sums: [sums, _], .. } = worker;
        kernels.multiply(Rows::listed(matrix, &rows[task * TASK_ROWS..][..out.len()]), input, scratch, sums);
        out.copy_from_slice(&sums.token(0)[..out.len()]);
    });
}
