//! Greedy selection.

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidates, Sampler};

/// Selects the highest logit; the first one if several are equal.
pub fn greedy() -> Box<dyn Sampler> {
    Box::new(Greedy)
}

#[derive(Clone)]
struct Greedy;

impl Sampler for Greedy {
    fn name(&self) -> &'static CStr {
        c"greedy"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.selected = candidates.best();
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
