//! "Exclude top choices".

use std::ffi::CStr;

use hearth_base::Result;

use super::random::Random;
use super::{Candidates, Disabled, Sampler};

/// With chance `probability`, drops all but the least likely of the candidates that reach
/// `threshold`, provided `min_keep` remain. `probability <= 0` or `threshold > 0.5` turns it off.
pub fn xtc(probability: f32, threshold: f32, min_keep: usize, seed: u32) -> Box<dyn Sampler> {
    if probability <= 0.0 || threshold > 0.5 {
        return Box::new(Disabled(c"?xtc"));
    }
    Box::new(Xtc { probability, threshold, min_keep, random: Random::new(seed) })
}

#[derive(Clone)]
struct Xtc {
    probability: f32,
    threshold: f32,
    min_keep: usize,
    random: Random,
}

impl Sampler for Xtc {
    fn name(&self) -> &'static CStr {
        c"xtc"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        if candidates.len() < 2 || self.random.unit_f32() > self.probability {
            return Ok(());
        }
        candidates.sorted_softmax();
        let likely = candidates.iter().take_while(|candidate| candidate.p >= self.threshold);
        let excluded = likely.count().saturating_sub(1);
        if candidates.len() - excluded >= self.min_keep {
            candidates.skip(excluded);
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.random = self.random.restarted();
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
