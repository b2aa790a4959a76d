//! Comparing logits with the original model's.

use super::algebra::{Dense, multiply};
use super::estimator::CHUNK_TOKENS;
use crate::calibration::{Passage, Runner};
use hearth::model::Vector;
use hearth::model::spec::Head;
use hearth::{DType, Observer, Token};
use hearth_base::quant::Matrix;
use hearth_base::sys::parts::Chunks;
use hearth_base::sys::pool::Team;
use hearth_base::{Progress, Result, ensure};
use hearth_cpu::{Workspace, add, add_scaled, dot, scale, softcap, softmax};
use std::ops::AddAssign;

/// Whether a measured KL divergence shows that `budget` is kept. Rounding can make one below a millionth read as zero.
pub fn is_within(kl: f64, budget: f64) -> bool {
    kl <= budget && 1e-6 <= budget
}

/// Sums over the tokens that were compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quality {
    pub tokens: usize,
    divergence: f64,
    /// How much less likely the text's next tokens became, in nats.
    surprise: f64,
    agreements: usize,
}

impl Quality {
    /// The mean KL divergence from the original, in nats.
    pub fn kl(&self) -> f64 {
        (self.divergence / self.tokens as f64).clamp(0.0, f64::INFINITY)
    }

    pub fn perplexity_ratio(&self) -> f64 {
        (self.surprise / self.tokens as f64).exp()
    }

    /// The share of tokens at which both models rank the same token first.
    pub fn top1_agreement(&self) -> f64 {
        self.agreements as f64 / self.tokens as f64
    }

    /// Overwrites `original`.
    fn of_token(original: &mut [f32], changed: &[f32], next: Token, scratch: &mut Vec<f32>) -> Self {
        let normalise = |logits: &mut [f32]| {
            let peak = logits.iter().copied().fold(f32::MIN, |peak, logit| if logit > peak { logit } else { peak });
            let best = logits.iter().position(|&logit| logit == peak).unwrap_or(0);
            softmax(logits);
            (best, f64::from(peak) - f64::from(logits[best]).ln())
        };
        scratch.clear();
        scratch.extend_from_slice(changed);
        let (changed_best, changed_total) = normalise(scratch);
        scratch.copy_from_slice(original);
        add_scaled(scratch, changed, -1.0);
        let (best, total) = normalise(original);
        let (divergence, surprise) = (f64::from(dot(original, scratch)), f64::from(scratch[next as usize]));
        let shift = changed_total - total;
        Self {
            tokens: 1,
            divergence: divergence + shift,
            surprise: surprise + shift,
            agreements: (best == changed_best).into(),
        }
    }
}

impl AddAssign for Quality {
    fn add_assign(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.divergence += other.divergence;
        self.surprise += other.surprise;
        self.agreements += other.agreements;
    }
}

/// A passage, and what the original's head read at each of its tokens. That is far smaller than the logits.
pub struct Known {
    pub passage: Passage,
    pub hidden: Dense,
}

impl Known {
    /// `runner` must output hidden states.
    pub fn all(runner: &mut Runner, passages: &[Passage], stage: (&str, Progress)) -> Result<Vec<Self>> {
        let mut states = Vec::new();
        runner.read_all(passages, stage, |context| states.extend(context.all_embeddings().map(|it| it.to_vec())))?;
        ensure!(states.iter().flatten().all(|value| value.is_finite()), "the model's activations are not finite");
        let known = |(passage, values): (&Passage, Vec<f32>)| Self {
            hidden: Dense { cols: values.len() / passage.tokens.len(), values },
            passage: passage.clone(),
        };
        Ok(passages.iter().zip(states).map(known).collect())
    }
}

/// A copy of the original's head, so that the model itself can be unloaded.
pub struct Judge {
    weights: (DType, usize, usize, Vec<u8>),
    scale: f32,
    bias: Option<Vector>,
    cap: Option<f32>,
    workspace: Workspace,
}

impl Judge {
    pub fn new(head: &Head) -> Self {
        let Matrix { dtype, rows, cols, data } = head.linear.weight.matrix();
        let (scale, bias) = (head.linear.scale, head.linear.bias.clone());
        Self {
            weights: (dtype, rows, cols, data.to_vec()),
            scale,
            bias,
            cap: head.softcap,
            workspace: Workspace::default(),
        }
    }

    pub fn head(&self) -> Matrix<'_> {
        let (dtype, rows, cols, ref data) = self.weights;
        Matrix { dtype, rows, cols, data }
    }

    /// Turns products with the head into logits.
    pub fn finish(&self, products: &mut [f32]) {
        for row in products.chunks_exact_mut(self.head().rows) {
            scale(row, self.scale);
            self.bias.iter().for_each(|bias| add(row, bias));
            self.cap.into_iter().for_each(|cap| softcap(row, cap));
        }
    }

    /// Compares the logits of a whole passage. Its first token is never approximated, and its last has no next one.
    pub fn compare(&mut self, team: &Team<'_>, known: &Known, logits: &[f32]) -> Quality {
        let (tokens, Matrix { rows: vocab, cols: width, .. }) = (&known.passage.tokens, self.head());
        let (mut total, mut scratch) = (Quality::default(), vec![Vec::new(); team.size()]);
        for first in (1..tokens.len() - 1).step_by(CHUNK_TOKENS) {
            let count = CHUNK_TOKENS.min(tokens.len() - 1 - first);
            let (dtype, rows, cols, ref data) = self.weights;
            let hidden = &known.hidden.values[first * width..][..count * width];
            let mut original = multiply(team, &mut self.workspace, hidden, Matrix { dtype, rows, cols, data });
            self.finish(&mut original.values);
            let mut each = vec![Quality::default(); count];
            let parts = (Chunks::new(&mut original.values, vocab), Chunks::new(&mut each, 1));
            team.each_with(parts, &mut scratch, |index, (original, quality), scratch| {
                let changed = &logits[(first + index) * vocab..][..vocab];
                quality[0] = Quality::of_token(original, changed, tokens[first + index + 1], scratch);
            });
            each.into_iter().for_each(|quality| total += quality);
        }
        total
    }

    /// The mean KL divergence of the original while `change` alters its activations.
    pub fn try_out(
        &mut self,
        team: &Team<'_>,
        runner: &mut Runner,
        change: impl Observer + 'static,
        passages: &[Known],
        mut after_each: impl FnMut(),
    ) -> Result<f64> {
        let mut total = Quality::default();
        runner.observe(change, |runner| {
            passages.iter().try_for_each(|known| {
                total += self.compare(team, known, runner.read(&known.passage)?);
                after_each();
                Ok(())
            })
        })?;
        Ok(total.kl())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_follow_their_definitions() {
        let (original, changed) = ([0.5f64, 0.3, 0.2], [0.25f64, 0.7, 0.05]);
        let logits = |chances: [f64; 3], shift: f64| chances.map(|chance| (chance.ln() + shift) as f32);
        let quality = Quality::of_token(&mut logits(original, 20.0), &logits(changed, -3.0), 2, &mut Vec::new());
        let kl: f64 = original.iter().zip(changed).map(|(p, q)| p * (p / q).ln()).sum();
        assert!((quality.kl() - kl).abs() < 1e-4 && (quality.perplexity_ratio() - 4.0).abs() < 1e-3, "{quality:?}");
        assert_eq!(quality.top1_agreement(), 0.0);
        let same = Quality::of_token(&mut logits(original, 1.0), &logits(original, 2.0), 0, &mut Vec::new());
        assert!(same.kl() < 1e-6 && same.top1_agreement() == 1.0);
    }
}
