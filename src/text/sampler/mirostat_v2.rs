//! Mirostat 2 (arXiv:2007.14966): a ceiling on surprise, steered to hold its average steady.

use std::ffi::CStr;

use hearth_base::Result;

use super::mirostat::Feedback;
use super::{Candidates, Sampler};

/// Selects tokens whose surprise averages `tau` bits, learning at rate `eta`.
pub fn mirostat_v2(seed: u32, tau: f32, eta: f32) -> Box<dyn Sampler> {
    Box::new(MirostatV2 { feedback: Feedback::new(seed, tau, eta) })
}

#[derive(Clone)]
struct MirostatV2 {
    feedback: Feedback,
}

impl Sampler for MirostatV2 {
    fn name(&self) -> &'static CStr {
        c"mirostat-v2"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.sorted_softmax();
        let too_surprising = candidates.iter().position(|c| -c.p.log2() > self.feedback.mu);
        self.feedback.select(candidates, too_surprising.unwrap_or(candidates.len()));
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
