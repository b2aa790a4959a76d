//! Temperature.

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidates, Disabled, Sampler};

/// Divides the logits by `temperature`; at zero or below, rules out all but the best.
/// A temperature of 1 turns it off.
pub fn temp(temperature: f32) -> Box<dyn Sampler> {
    if temperature == 1.0 {
        return Box::new(Disabled(c"?temp"));
    }
    Box::new(Temp { temperature })
}

#[derive(Clone)]
struct Temp {
    temperature: f32,
}

impl Sampler for Temp {
    fn name(&self) -> &'static CStr {
        c"temp"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        scale(candidates, self.temperature);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}

pub(super) fn scale(candidates: &mut Candidates, temperature: f32) {
    if temperature <= 0.0 {
        let best = candidates.best();
        for (index, candidate) in candidates.iter_mut().enumerate() {
            if Some(index) != best {
                candidate.logit = f32::NEG_INFINITY;
            }
        }
    } else {
        candidates.iter_mut().for_each(|candidate| candidate.logit /= temperature);
    }
}
