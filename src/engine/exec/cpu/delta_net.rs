//! The gated delta rule on the CPU.

use super::registers::Rows;
use super::{Cpu, each_row};
use crate::exec::Reg;
use crate::model::spec::DeltaNet;
use hearth_base::Result;
use hearth_base::sys::parts::{Chunks, Tiles};
use hearth_cpu::{self as kernels, Activation};
use std::ops::Range;

impl Cpu<'_> {
    pub(super) fn run_delta_net(&mut self, layer: usize, net: &DeltaNet) -> Result<()> {
        let regs = [Reg::Mixed, Reg::Spare, Reg::Query, Reg::Key, Reg::Value];
        let [out, convolved, input, strengths, decays] = self.host.registers.many(regs);
        let (dim, len, states) = (net.head_dim, net.state_len(), &mut self.host.states[layer]);
        let out_width = net.value_heads * dim;
        let out = out.shape(input.count, out_width)?;
        for run in &self.step.runs {
            let Some(seq) = run.seqs.first() else { continue };
            let state = &mut states[seq * len..][..len];
            if run.fresh {
                state.fill(0.0);
            }
            let (history, heads) = state.split_at_mut(net.history_len());
            convolved.shape(run.tokens.len(), input.width)?;
            each_row(self.team, convolved, |index, row| {
                convolve(net, history, input, run.tokens.start..run.tokens.start + index + 1, row);
            });
            remember(history, &input.values()[run.tokens.start * input.width..run.tokens.end * input.width]);

            let results = &mut out[run.tokens.start * out_width..run.tokens.end * out_width];
            let parts = (Chunks::new(heads, dim * dim), Tiles::new(results, out_width, usize::MAX, dim));
            self.team.each(parts, |head, (state, mut results), _| {
                for (index, token) in run.tokens.clone().enumerate() {
                    let part = |index_in_row: usize| &convolved.row(index)[index_in_row * dim..][..dim];
                    let shared = head % net.key_heads;
                    let (query, key, value) =
                        (part(shared), part(net.key_heads + shared), part(2 * net.key_heads + head));
                    let strength = 1.0 / (1.0 + (-strengths.row(token)[head]).exp());
                    let keep = (softplus(decays.row(token)[head]) * net.decay_rate[head]).exp();
                    let result = results.row(index);
                    kernels::delta_rule(state, &kernels::DeltaStep { query, key, value, keep, strength }, result);
                    kernels::scale(result, 1.0 / (dim as f32).sqrt());
                }
            });
            run.seqs.iter().skip(1).for_each(|other| states.copy_within(seq * len..(seq + 1) * len, other * len));
        }
        Ok(())
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The convolution at the last of `tokens`, activated, with its queries and keys scaled to unit length.
fn convolve(net: &DeltaNet, history: &[f32], input: &Rows, tokens: Range<usize>, out: &mut [f32]) {
    let newest_first = tokens.rev().map(|token| input.row(token)).chain(history.rchunks_exact(input.width));
    out.fill(0.0);
    for (tap, values) in net.taps.rchunks_exact(input.width).zip(newest_first) {
        out.iter_mut().zip(tap.iter().zip(values)).for_each(|(sum, (weight, value))| *sum += weight * value);
    }
    Activation::Silu.apply(out);
    for head in out.chunks_exact_mut(net.head_dim).take(2 * net.key_heads) {
        kernels::scale(head, 1.0 / (kernels::dot(head, head) + net.norm.eps).sqrt());
    }
}

/// Slides `latest` into the end of `history`.
fn remember(history: &mut [f32], latest: &[f32]) {
    let new = latest.len().min(history.len());
    let kept = history.len() - new;
    history.copy_within(new.., 0);
    history[kept..].copy_from_slice(&latest[latest.len() - new..]);
}
