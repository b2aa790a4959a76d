//! Top-k truncation.

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidates, Disabled, Sampler};

/// Keeps the `k` highest logits, sorted. `k <= 0` turns it off.
pub fn top_k(k: i32) -> Box<dyn Sampler> {
    if k <= 0 {
        return Box::new(Disabled(c"?top-k"));
    }
    Box::new(TopK { k: k as usize })
}

#[derive(Clone)]
struct TopK {
    k: usize,
}

impl Sampler for TopK {
    fn name(&self) -> &'static CStr {
        c"top-k"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.keep_best(self.k);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
