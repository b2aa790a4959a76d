//! Locally typical truncation (arXiv:2202.00666).

use std::ffi::CStr;

use hearth_base::Result;

use super::candidates::clear_with_room;
use super::{Candidate, Candidates, Disabled, Sampler};

/// Keeps the candidates whose surprise is nearest the entropy until their probabilities exceed
/// `p`, and at least `min_keep`. `p >= 1` turns it off.
pub fn typical(p: f32, min_keep: usize) -> Box<dyn Sampler> {
    if p >= 1.0 {
        return Box::new(Disabled(c"?typical"));
    }
    Box::new(Typical { p, min_keep, scored: Vec::new() })
}

struct Typical {
    p: f32,
    min_keep: usize,
    scored: Vec<Scored>,
}

struct Scored {
    distance: f32,
    rank: usize,
    candidate: Candidate,
}

impl Sampler for Typical {
    fn name(&self) -> &'static CStr {
        c"typical"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.sorted_softmax();
        let entropy = candidates.entropy();
        clear_with_room(&mut self.scored, candidates.len())?;
        self.scored.extend(candidates.iter().enumerate().map(|(rank, &candidate)| Scored {
            distance: (-candidate.p.ln() - entropy).abs(),
            rank,
            candidate,
        }));
        self.scored.sort_unstable_by(|a, b| a.distance.total_cmp(&b.distance).then(a.rank.cmp(&b.rank)));

        let mut mass = 0.0;
        let mut kept = 0;
        for scored in &self.scored {
            candidates[kept] = scored.candidate;
            mass += scored.candidate.p;
            kept += 1;
            if mass > self.p && kept >= self.min_keep {
                break;
            }
        }
        candidates.truncate(kept);
        candidates.sorted = false;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        typical(self.p, self.min_keep)
    }
}
