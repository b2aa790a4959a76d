//! Top-nσ masking (arXiv:2411.07641).

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidates, Disabled, Sampler};

/// Rules out the logits more than `n` standard deviations below the best. `n <= 0` turns it off.
pub fn top_n_sigma(n: f32) -> Box<dyn Sampler> {
    TopNSigma { n, sorts: false }.unless_off()
}

/// [`top_n_sigma`] as llama.cpp b9222 has it: it also sorts the list and sets the probabilities.
pub fn top_n_sigma_sorting(n: f32) -> Box<dyn Sampler> {
    TopNSigma { n, sorts: true }.unless_off()
}

#[derive(Clone)]
struct TopNSigma {
    n: f32,
    sorts: bool,
}

impl TopNSigma {
    fn unless_off(self) -> Box<dyn Sampler> {
        if self.n <= 0.0 { Box::new(Disabled(c"?top-n-sigma")) } else { Box::new(self) }
    }
}

impl Sampler for TopNSigma {
    fn name(&self) -> &'static CStr {
        c"top-n-sigma"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        let logits = candidates.iter().map(|c| c.logit).filter(|&logit| logit > f32::NEG_INFINITY);
        let count = logits.clone().count() as f32;
        let max = logits.clone().fold(f32::NEG_INFINITY, f32::max);
        let mean = logits.clone().sum::<f32>() / count;
        let squares = logits.fold(0.0f32, |sum, logit| {
            let deviation = f64::from(logit - mean);
            (f64::from(sum) + deviation * deviation) as f32
        });
        let floor = max - self.n * (squares / count).sqrt();
        for candidate in candidates.iter_mut().filter(|candidate| candidate.logit < floor) {
            candidate.logit = f32::NEG_INFINITY;
        }
        if self.sorts && candidates.len() > 1 {
            candidates.sorted_softmax();
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
