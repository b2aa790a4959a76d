//! Mirostat (arXiv:2007.14966): top-k with k steered to hold the surprise steady.

use std::ffi::CStr;

use hearth_base::Result;

use super::random::Random;
use super::{Candidates, Sampler};

/// Selects tokens whose surprise averages `tau` bits, learning at rate `eta`. The Zipf exponent
/// of a vocabulary of `n_vocab` tokens is estimated from the best `m`.
pub fn mirostat(n_vocab: i32, seed: u32, tau: f32, eta: f32, m: i32) -> Box<dyn Sampler> {
    let fitted = if m > 0 { m as usize } else { usize::MAX };
    Box::new(Mirostat { n_vocab: n_vocab as f32, fitted, feedback: Feedback::new(seed, tau, eta) })
}

/// The control loop that both versions of Mirostat share.
#[derive(Clone)]
pub(super) struct Feedback {
    tau: f32,
    eta: f32,
    /// The most surprise allowed at the next step.
    pub(super) mu: f32,
    random: Random,
}

impl Feedback {
    pub(super) fn new(seed: u32, tau: f32, eta: f32) -> Self {
        Self { tau, eta, mu: 2.0 * tau, random: Random::new(seed) }
    }

    /// Draws from the `count` best candidates and corrects `mu` by the surprise of the result.
    pub(super) fn select(&mut self, candidates: &mut Candidates, count: usize) {
        candidates.keep_best(count.max(1));
        candidates.softmax();
        candidates.selected = self.random.pick(candidates);
        let surprise = candidates.selected.map(|index| -candidates[index].p.log2());
        // A step with no possible token must not poison the later ones.
        if let Some(surprise) = surprise.filter(|surprise| surprise.is_finite()) {
            self.mu -= self.eta * (surprise - self.tau);
        }
    }

    pub(super) fn reset(&mut self) {
        self.mu = 2.0 * self.tau;
        self.random = self.random.restarted();
    }

    pub(super) fn seed(&self) -> u32 {
        self.random.seed()
    }
}

#[derive(Clone)]
struct Mirostat {
    n_vocab: f32,
    fitted: usize,
    feedback: Feedback,
}

impl Mirostat {
    /// The least-squares slope of log probability against log rank.
    fn zipf_exponent(&self, candidates: &Candidates) -> f32 {
        let (mut products, mut squares) = (0.0, 0.0);
        for (index, pair) in candidates.windows(2).take(self.fitted - 1).enumerate() {
            let rank_step = ((index + 2) as f32 / (index + 1) as f32).ln();
            products += rank_step * (pair[0].p / pair[1].p).ln();
            squares += rank_step * rank_step;
        }
        products / squares
    }
}

impl Sampler for Mirostat {
    fn name(&self) -> &'static CStr {
        c"mirostat"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.sorted_softmax();
        let exponent = self.zipf_exponent(candidates);
        let excess = exponent - 1.0;
        let base = excess * 2f32.powf(self.feedback.mu) / (1.0 - self.n_vocab.powf(-excess));
        let k = base.powf(1.0 / exponent);
        // A k too large for an `int` means the best token alone, as in llama.cpp on x86-64.
        let count = if k < i32::MAX as f32 { k as usize } else { 1 };
        self.feedback.select(candidates, count);
        Ok(())
    }

    fn reset(&mut self) {
        self.feedback.reset();
    }

    fn seed(&self) -> Option<u32> {
        Some(self.feedback.seed())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
