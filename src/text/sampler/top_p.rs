//! Nucleus truncation (arXiv:1904.09751).

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidates, Disabled, Sampler, ranking};

/// How many candidates are ranked before the first look at their mass. The nucleus is usually
/// far smaller than the vocabulary, so most of the list is never sorted.
const FIRST_RANKED: usize = 128;

/// Keeps the fewest top candidates whose probabilities reach `p`, and at least `min_keep`.
/// `p >= 1` turns it off.
pub fn top_p(p: f32, min_keep: usize) -> Box<dyn Sampler> {
    if p >= 1.0 {
        return Box::new(Disabled(c"?top-p"));
    }
    Box::new(TopP { p, min_keep })
}

#[derive(Clone)]
struct TopP {
    p: f32,
    min_keep: usize,
}

impl Sampler for TopP {
    fn name(&self) -> &'static CStr {
        c"top-p"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.softmax();
        let mut ranked = if candidates.sorted { candidates.len() } else { 0 };
        let mut kept = 0;
        let mut mass = 0.0;
        while kept < candidates.len() {
            if kept == ranked {
                let more = FIRST_RANKED.max(ranked.saturating_mul(16));
                ranking::best_first(&mut candidates[ranked..], more);
                ranked += more;
            }
            mass += candidates[kept].p;
            kept += 1;
            if mass >= self.p && kept >= self.min_keep {
                break;
            }
        }
        candidates.truncate(kept);
        candidates.sorted = true;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
