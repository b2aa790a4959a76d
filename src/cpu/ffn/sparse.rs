//! The FFN of a file with a row for each neuron in all its matrices, so that unselected neurons are never read.

use super::neurons::{BATCH, CHUNK, Mask, Neurons};
use super::selection::low_bits;
use super::{FfnWork, Selection, set_bits};
use crate::simd::weights::{Input, Kernels, MAX_LANES, Rows, SPAN, Terms};
use crate::workspace::{Worker, Workspace, grown};
use hearth_base::Result;
use hearth_base::quant::Matrix;
use hearth_base::sys::parts::{Chunks, Tiles};
use hearth_base::sys::pool::Team;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// With fewer tokens than this, too few rows are shared to pay for a second pass.
const LEAST_BATCH: usize = 6;
/// One token's neurons are cut into at most this many shares, whatever the team's size: the order of the additions
/// depends on the cut.
const SHARES: usize = 16;
const LEAST_SHARE: usize = 32;

/// The sum over the selected neurons `j` of their values times `down_t[j]`.
#[derive(Clone, Copy)]
pub struct SparseFfn<'a> {
    pub neurons: Neurons<'a>,
    pub down_t: Matrix<'a>,
}

/// Writes the FFN of each row of `x`, over that token's selected neurons, to `out`.
pub fn sparse_ffn(
    team: &Team<'_>,
    workspace: &mut Workspace,
    ffn: &SparseFfn<'_>,
    x: &[f32],
    selection: &Selection,
    out: &mut [f32],
) -> Result<FfnWork> {
    let SparseFfn { neurons: neurons @ Neurons { up, .. }, down_t } = *ffn;
    let Workspace { multiplier, hidden, selected, terms } = workspace;
    let kernels = multiplier.kernels;
    let (input, workers) = multiplier.prepare(team, x, up.cols, neurons.matrices());
    assert!(down_t.rows == up.rows && selection.neurons() == up.rows && selection.tokens() >= input.tokens);
    let mut pass = Pass { team, kernels, workers, neurons, down_t, selection };

    let step = if input.tokens < LEAST_BATCH { 1 } else { input.tokens.div_ceil(input.tokens.div_ceil(BATCH)) };
    let terms = grown(terms, if step == 1 { 0 } else { down_t.rows.div_ceil(CHUNK) });
    terms.iter_mut().flatten().try_for_each(|terms| terms.reserve(CHUNK / 2, step))?;
    let mut work = FfnWork::default();
    for (index, out) in out[..input.tokens * down_t.cols].chunks_mut(step * down_t.cols).enumerate() {
        let first = index * step;
        let input = input.slice(first..first + out.len() / down_t.cols);
        work += match step {
            1 => pass.one_token(input, first, selected, hidden, out),
            _ => pass.batch(input, first, terms, out),
        };
    }
    Ok(work)
}

struct Pass<'a> {
    team: &'a Team<'a>,
    kernels: &'a Kernels,
    workers: &'a mut [Worker],
    neurons: Neurons<'a>,
    down_t: Matrix<'a>,
    selection: &'a Selection,
}

impl Pass<'_> {
    /// Each task takes an equal share of the selected neurons through gate, up and down; then the shares are added.
    fn one_token(
        &mut self,
        input: Input<'_>,
        token: usize,
        selected: &mut Vec<u32>,
        shares: &mut Vec<f32>,
        out: &mut [f32],
    ) -> FfnWork {
        let Self { team, kernels, neurons, down_t, .. } = *self;
        selected.clear();
        selected.reserve(down_t.rows);
        selected.extend(self.selection.iter(token).map(|neuron| neuron as u32));
        let share_of = |neurons: usize| neurons.div_ceil(SHARES).max(LEAST_SHARE).next_multiple_of(MAX_LANES);
        let share = share_of(selected.len());
        let shares = &mut grown(shares, SHARES * out.len())[..selected.len().div_ceil(share) * out.len()];
        let bytes = AtomicU64::new(0);
        team.each_with(Chunks::new(shares, out.len()), self.workers, |task, sum, worker| {
            let selected = &selected[task * share..selected.len().min((task + 1) * share)];
            worker.expect_rows(share_of(down_t.rows));
            let (live, read) = neurons.of_token(kernels, input, selected, worker);
            let rows = Rows::listed(down_t, &worker.list[..live]);
            bytes.fetch_add(read + rows.bytes(), Relaxed);
            sum.fill(0.0);
            kernels.add_rows(rows, &worker.values[..live], sum, &mut worker.scratch);
        });
        let width = down_t.cols.div_ceil(team.size()).next_multiple_of(SPAN);
        team.each(Chunks::new(out, width), |task, out, _| {
            out.fill(0.0);
            for share in shares.chunks_exact(down_t.cols) {
                out.iter_mut().zip(&share[task * width..]).for_each(|(out, part)| *out += part);
            }
        });
        FfnWork { neurons: selected.len() as u64, bytes: bytes.into_inner() }
    }

    /// Tasks first take chunks of neurons, for all tokens, and then spans of the output's columns, for all neurons.
    fn batch(&mut self, input: Input<'_>, first: usize, terms: &mut [[Terms; 2]], out: &mut [f32]) -> FfnWork {
        let Self { team, kernels, neurons, down_t, selection, .. } = *self;
        let (evaluated, bytes) = (AtomicU64::new(0), AtomicU64::new(0));
        team.each_with(Chunks::new(terms, 1), self.workers, |chunk, terms, worker| {
            let range = chunk * CHUNK..down_t.rows.min((chunk + 1) * CHUNK);
            let masks = &mut [Mask::default(); BATCH][..input.tokens];
            masks.iter_mut().zip(first..).for_each(|(mask, token)| *mask = selection.mask(token, range.start));
            evaluated.fetch_add(masks.as_flattened().iter().map(|word| u64::from(word.count_ones())).sum(), Relaxed);
            let mut read = neurons.slice(range.clone()).of_batch(kernels, input, masks, worker);
            for (half, terms) in terms[0].iter_mut().enumerate() {
                collect_terms(range.start, half, masks, &worker.values, terms);
                read += (terms.rows().len() * down_t.row_bytes()) as u64;
            }
            bytes.fetch_add(read, Relaxed);
        });
        team.each_with(Tiles::new(out, down_t.cols, input.tokens, SPAN), self.workers, |_, mut tile, worker| {
            let (cols, sums) = (tile.cols(), &mut worker.span_sums);
            kernels.add_terms(down_t, cols.clone(), terms.iter().flatten(), input.tokens, &mut worker.scratch, sums);
            for token in tile.rows() {
                tile.row(token).copy_from_slice(&sums.token(token)[..cols.len()]);
            }
        });
        FfnWork { neurons: evaluated.into_inner(), bytes: bytes.into_inner() }
    }
}

/// Lists the live neurons in one half of the chunk that starts at `first`. A half's decoded rows fit the L1 cache.
fn collect_terms(first: usize, half: usize, masks: &[Mask], values: &[f32], terms: &mut Terms) {
    let below = |end: usize, word: usize| low_bits(end.saturating_sub(64 * word));
    let within: Mask = std::array::from_fn(|word| below((half + 1) * CHUNK / 2, word) & !below(half * CHUNK / 2, word));
    let live: Mask = std::array::from_fn(|word| masks.iter().fold(0, |live, mask| live | mask[word]) & within[word]);
    let mut positions = [0; CHUNK];
    set_bits(&live).enumerate().for_each(|(position, neuron)| positions[neuron] = position);
    terms.reset(set_bits(&live).map(|neuron| (first + neuron) as u32));
    for (mask, values) in masks.iter().zip(values.chunks(CHUNK)) {
        let mask: Mask = std::array::from_fn(|word| mask[word] & within[word]);
        terms.push_token(set_bits(&mask).map(|neuron| (positions[neuron], values[neuron])));
    }
}
