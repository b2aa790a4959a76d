//! Adaptive-p: prefers tokens near a target probability.

use std::ffi::CStr;

use hearth_base::Result;

use super::candidates::clear_with_room;
use super::random::Random;
use super::{Candidates, Sampler};
use crate::Token;

/// The bell that replaces the logits: its height, its width in probability, and how fast it falls.
const PEAK: f32 = 5.0;
const WIDTH: f32 = 0.3;
const SHARPNESS: f32 = 10.0;

/// Selects tokens whose probability averages `target` over about `1 / (1 - decay)` steps.
/// A negative target selects by the plain probabilities.
pub fn adaptive_p(target: f32, decay: f32, seed: u32) -> Box<dyn Sampler> {
    let decay = decay.clamp(0.0, 0.99);
    Box::new(AdaptiveP {
        target,
        decay,
        average: Average::at(target, decay),
        pending: None,
        original: Vec::new(),
        random: Random::new(seed),
    })
}

/// An exponential moving average of the probabilities of the accepted tokens.
#[derive(Clone, Copy)]
struct Average {
    sum: f32,
    weight: f32,
}

impl Average {
    /// As if every token so far had had probability `p`.
    fn at(p: f32, decay: f32) -> Self {
        Self { sum: p / (1.0 - decay), weight: 1.0 / (1.0 - decay) }
    }
}

struct AdaptiveP {
    target: f32,
    decay: f32,
    average: Average,
    /// The last selection and its probability before reshaping; it counts once accepted.
    pending: Option<(Token, f32)>,
    original: Vec<f32>,
    random: Random,
}

impl Sampler for AdaptiveP {
    fn name(&self) -> &'static CStr {
        c"adaptive-p"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.softmax();
        if self.target < 0.0 {
            candidates.selected = self.random.pick(candidates);
            return Ok(());
        }
        clear_with_room(&mut self.original, candidates.len())?;
        self.original.extend(candidates.iter().map(|candidate| candidate.p));

        // Aim as far past the target as the average has fallen short of it.
        let average = self.average.sum / self.average.weight;
        let aim = (2.0 * self.target.min(1.0) - average).clamp(0.0, 1.0);
        for candidate in candidates.iter_mut().filter(|c| c.logit > f32::NEG_INFINITY) {
            let miss = ((candidate.p - aim) * (1.0 / WIDTH)).abs();
            candidate.logit = PEAK - SHARPNESS * miss * miss / (1.0 + miss);
        }
        candidates.softmax();
        candidates.selected = self.random.pick(candidates);
        self.pending = candidates.selected.map(|index| (candidates[index].id, self.original[index]));
        Ok(())
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        if let Some((selected, p)) = self.pending.take()
            && selected == token
            && p.is_finite()
        {
            self.average.sum = p + self.decay * self.average.sum;
            self.average.weight = 1.0 + self.decay * self.average.weight;
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.average = Average::at(self.target, self.decay);
        self.pending = None;
        self.random = self.random.restarted();
    }

    /// The fork keeps the average but restarts the random sequence, as llama.cpp's clone does.
    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(Self { original: Vec::new(), random: self.random.restarted(), ..*self })
    }
}
