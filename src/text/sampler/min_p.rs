//! Min-p truncation.

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidate, Candidates, Disabled, Sampler};

/// Keeps the candidates at least `p` times as likely as the best, and at least `min_keep`.
/// `p <= 0` turns it off.
pub fn min_p(p: f32, min_keep: usize) -> Box<dyn Sampler> {
    if p <= 0.0 {
        return Box::new(Disabled(c"?min-p"));
    }
    Box::new(MinP { log_p: p.ln(), min_keep: min_keep.max(1) })
}

#[derive(Clone)]
struct MinP {
    log_p: f32,
    min_keep: usize,
}

impl Sampler for MinP {
    fn name(&self) -> &'static CStr {
        c"min-p"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        let floor = candidates.max_logit() + self.log_p;
        let passes = |candidate: &Candidate| candidate.logit >= floor;
        if !candidates.sorted && candidates.iter().filter(|c| passes(c)).nth(self.min_keep - 1).is_some() {
            candidates.retain(passes);
        } else {
            candidates.sort();
            let optional = candidates.iter().skip(self.min_keep);
            let extra = optional.take_while(|candidate| passes(candidate)).count();
            candidates.truncate(self.min_keep + extra);
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
