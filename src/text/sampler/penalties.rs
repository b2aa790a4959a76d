//! Repetition, frequency and presence penalties.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ffi::CStr;

use hearth_base::Result;
use rustc_hash::FxHashMap;

use super::{Candidates, Disabled, Sampler};
use crate::Token;

/// Lowers the logits of the last `window` accepted tokens: by the factor `repeat`, by `frequency`
/// per occurrence and by `presence` once. An empty window or neutral amounts turn it off.
pub fn penalties(window: usize, repeat: f32, frequency: f32, presence: f32) -> Box<dyn Sampler> {
    if window == 0 || (repeat == 1.0 && frequency == 0.0 && presence == 0.0) {
        return Box::new(Disabled(c"?penalties"));
    }
    Box::new(Penalties { window, repeat, frequency, presence, recent: VecDeque::new(), counts: FxHashMap::default() })
}

#[derive(Clone)]
struct Penalties {
    window: usize,
    repeat: f32,
    frequency: f32,
    presence: f32,
    /// Grows with the text rather than with `window`, which may be huge.
    recent: VecDeque<Token>,
    counts: FxHashMap<Token, u32>,
}

impl Sampler for Penalties {
    fn name(&self) -> &'static CStr {
        c"penalties"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        candidates.adjust_listed(&self.counts, |logit, &count| {
            let damped = if *logit <= 0.0 { *logit * self.repeat } else { *logit / self.repeat };
            *logit = damped - (count as f32 * self.frequency + self.presence);
        });
        Ok(())
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        if self.recent.len() == self.window
            && let Some(oldest) = self.recent.pop_front()
            && let Entry::Occupied(mut count) = self.counts.entry(oldest)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        self.recent.push_back(token);
        *self.counts.entry(token).or_default() += 1;
        Ok(())
    }

    fn reset(&mut self) {
        self.recent.clear();
        self.counts.clear();
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
