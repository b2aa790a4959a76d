//! Temperature that follows the entropy (arXiv:2309.02772).

use std::ffi::CStr;

use hearth_base::Result;

use super::temp::scale;
use super::{Candidates, Disabled, Sampler};

/// Applies a temperature within `delta` of `temperature`: the flatter the distribution, the
/// higher, along a curve set by `exponent`. With `delta <= 0` the temperature is fixed.
pub fn temp_ext(temperature: f32, delta: f32, exponent: f32) -> Box<dyn Sampler> {
    if temperature == 1.0 && delta <= 0.0 {
        return Box::new(Disabled(c"?temp-ext"));
    }
    Box::new(TempExt { temperature, delta, exponent })
}

#[derive(Clone)]
struct TempExt {
    temperature: f32,
    delta: f32,
    exponent: f32,
}

impl TempExt {
    fn temperature_for(&self, candidates: &Candidates) -> f32 {
        let coldest = (self.temperature - self.delta).max(0.0);
        let hottest = self.temperature + self.delta;
        let uniform_entropy = -(1.0 / candidates.len() as f32).ln();
        let flatness = candidates.entropy() / uniform_entropy;
        coldest + (hottest - coldest) * flatness.powf(self.exponent)
    }
}

impl Sampler for TempExt {
    fn name(&self) -> &'static CStr {
        c"temp-ext"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        if self.delta <= 0.0 || self.delta.is_nan() {
            scale(candidates, self.temperature);
        } else if candidates.len() > 1 {
            candidates.sorted_softmax();
            scale(candidates, self.temperature_for(candidates));
            precise_softmax(candidates);
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}

/// Softmax in double precision.
fn precise_softmax(candidates: &mut Candidates) {
    let max = f64::from(candidates.max_logit());
    let mut total = 0.0;
    for candidate in candidates.iter_mut() {
        let weight = match candidate.logit {
            f32::INFINITY => 1.0,
            logit if logit > f32::NEG_INFINITY => (f64::from(logit) - max).exp(),
            _ => 0.0,
        };
        candidate.p = weight as f32;
        total += weight;
    }
    for candidate in candidates.iter_mut() {
        candidate.p = (f64::from(candidate.p) / total) as f32;
    }
}
