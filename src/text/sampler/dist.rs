//! Random selection.

use std::ffi::CStr;

use hearth_base::Result;

use super::random::{Random, first_reaching};
use super::{Candidates, Sampler};

/// Selects a candidate at random, by the softmax of the logits.
pub fn dist(seed: u32) -> Box<dyn Sampler> {
    Box::new(Dist { random: Random::new(seed), draws_for_one: true })
}

/// [`dist`] as llama.cpp b9222 has it: a lone candidate does not use up a random number.
pub fn dist_sparing_draws(seed: u32) -> Box<dyn Sampler> {
    Box::new(Dist { random: Random::new(seed), draws_for_one: false })
}

#[derive(Clone)]
struct Dist {
    random: Random,
    draws_for_one: bool,
}

impl Sampler for Dist {
    fn name(&self) -> &'static CStr {
        c"dist"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        let Some(last) = candidates.len().checked_sub(1) else {
            candidates.selected = None;
            return Ok(());
        };
        if last == 0 {
            if self.draws_for_one {
                self.random.unit_f64();
            }
            candidates[0].p = 1.0;
            candidates.selected = Some(0);
            return Ok(());
        }
        candidates.exponentiate();
        let weights = candidates.iter().map(|candidate| f64::from(candidate.p));
        let total: f64 = weights.clone().sum();
        let reached = first_reaching(weights, total * self.random.unit_f64());
        // Callers index with the selection unchecked, so there is one even when nothing is possible.
        candidates.selected = Some(reached.unwrap_or(last));
        for candidate in candidates.iter_mut() {
            candidate.p = (f64::from(candidate.p) / total) as f32;
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.random = self.random.restarted();
    }

    fn seed(&self) -> Option<u32> {
        Some(self.random.seed())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
