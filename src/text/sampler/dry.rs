//! "Don't repeat yourself": penalises the token that would lengthen a repetition.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::Arc;

use hearth_base::Result;
use rustc_hash::FxHashMap;

use super::candidates::clear_with_room;
use super::{Breakers, Candidates, Disabled, Sampler};
use crate::Token;

/// A repetition of `n >= allowed_length` tokens costs `multiplier * base^(n - allowed_length)`.
#[derive(Clone, Copy, Debug)]
pub struct DrySettings {
    /// The penalty for the shortest repetition that counts; 0 turns the sampler off.
    pub multiplier: f32,
    /// Its growth per further token; less than 1 turns the sampler off.
    pub base: f32,
    /// The length of the shortest repetition that counts.
    pub allowed_length: i32,
    /// How many accepted tokens are searched; 0 turns the sampler off.
    pub window: usize,
}

impl DrySettings {
    fn penalty(&self, length: usize) -> f32 {
        let mut exponent = length as i64 - i64::from(self.allowed_length);
        if self.base > 1.000_001 {
            // Keeps the power within `f32`.
            exponent = exponent.min(((f32::MAX.ln() / self.base.ln()) as i64).max(1));
        }
        (f64::from(self.multiplier) * f64::from(self.base).powf(exponent as f64)) as f32
    }

    fn counts(&self, length: usize) -> bool {
        length as i64 >= i64::from(self.allowed_length)
    }
}

/// The DRY sampler. `breakers` scans the vocabulary, so it is called only if the sampler is on.
pub fn dry(settings: DrySettings, breakers: impl FnOnce() -> Result<Breakers>) -> Result<Box<dyn Sampler>> {
    let enabled = settings.multiplier != 0.0 && settings.base >= 1.0 && settings.window > 0;
    if !enabled {
        return Ok(Box::new(Disabled(c"?dry")));
    }
    Ok(Box::new(Dry {
        settings,
        breakers: Arc::new(breakers()?),
        history: VecDeque::new(),
        echoes: Vec::new(),
        longest: FxHashMap::default(),
    }))
}

#[derive(Clone)]
struct Dry {
    settings: DrySettings,
    breakers: Arc<Breakers>,
    /// Newest first.
    history: VecDeque<Token>,
    echoes: Vec<usize>,
    /// Per token, the longest repetition that it would continue.
    longest: FxHashMap<Token, usize>,
}

impl Sampler for Dry {
    fn name(&self) -> &'static CStr {
        c"dry"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        let history = &*self.history.make_contiguous();
        let reach = self.breakers.tokens_since_last(history);
        let has_room = history.len() as i64 > i64::from(self.settings.allowed_length);
        if !has_room || !self.settings.counts(reach) {
            return Ok(());
        }
        common_prefix_lengths(history, &mut self.echoes)?;
        self.longest.clear();
        // The token that followed an earlier copy of the ending would repeat it further.
        for (&follower, &echo) in history.iter().zip(self.echoes.iter().skip(1)) {
            let length = echo.min(reach);
            if self.settings.counts(length) && !self.breakers.is_whole(follower) {
                let longest = self.longest.entry(follower).or_default();
                *longest = length.max(*longest);
            }
        }
        candidates.adjust_listed(&self.longest, |logit, &length| *logit -= self.settings.penalty(length));
        Ok(())
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        self.history.truncate(self.settings.window - 1);
        self.history.push_front(token);
        Ok(())
    }

    fn reset(&mut self) {
        self.history.clear();
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}

/// Sets `lengths[i]` to the length of the common prefix of `tokens` and `tokens[i..]`, in linear
/// time (the Z function).
fn common_prefix_lengths(tokens: &[Token], lengths: &mut Vec<usize>) -> Result<()> {
    clear_with_room(lengths, tokens.len() + 1)?;
    lengths.push(tokens.len());
    // The copy of a prefix that ends furthest along; inside it, earlier answers carry over.
    let mut copy = 0..0;
    for start in 1..tokens.len() {
        let known = if start < copy.end { lengths[start - copy.start].min(copy.end - start) } else { 0 };
        let pairs = tokens[known..].iter().zip(&tokens[start + known..]);
        let length = known + pairs.take_while(|(a, b)| a == b).count();
        if start + length > copy.end {
            copy = start..start + length;
        }
        lengths.push(length);
    }
    Ok(())
}
