//! Masking by a GBNF grammar.

use std::ffi::CStr;
use std::sync::Arc;

use hearth_base::Result;

use super::{Candidates, Disabled, Sampler};
use crate::Token;
use crate::grammar::{Matcher, TriggerWatch, Triggers};
use crate::vocab::Vocab;

/// A list shorter than the vocabulary by this factor is checked token by token, not with a mask.
const SHORT_LIST_RATIO: usize = 64;

/// Rules out the tokens that the GBNF `text`, starting at rule `root`, does not allow next.
/// With `triggers` it does nothing until one of them fires. An empty `text` allows everything.
pub fn grammar(vocab: Arc<Vocab>, text: &[u8], root: &[u8], triggers: Option<Triggers>) -> Result<Box<dyn Sampler>> {
    if text.is_empty() {
        return Ok(Box::new(Disabled(c"grammar")));
    }
    let matcher = Matcher::new(vocab, text, root)?;
    Ok(Box::new(Grammar { matcher, watch: triggers.map(TriggerWatch::new) }))
}

#[derive(Clone)]
struct Grammar {
    matcher: Matcher,
    watch: Option<TriggerWatch>,
}

impl Grammar {
    fn mask(&mut self, candidates: &mut Candidates) -> Result<()> {
        if candidates.len() < self.matcher.vocab().len() / SHORT_LIST_RATIO {
            for candidate in candidates.iter_mut() {
                if !self.matcher.allows(candidate.id)? {
                    candidate.logit = f32::NEG_INFINITY;
                }
            }
        } else {
            let allowed = self.matcher.allowed()?;
            for candidate in candidates.iter_mut() {
                let keep = allowed.contains(candidate.id);
                candidate.logit = std::hint::select_unpredictable(keep, candidate.logit, f32::NEG_INFINITY);
            }
        }
        Ok(())
    }
}

impl Sampler for Grammar {
    fn name(&self) -> &'static CStr {
        c"grammar"
    }

    /// If the grammar cannot answer, nothing is let through.
    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        if self.watch.as_ref().is_some_and(TriggerWatch::is_waiting) {
            return Ok(());
        }
        self.mask(candidates).inspect_err(|_| {
            candidates.iter_mut().for_each(|candidate| candidate.logit = f32::NEG_INFINITY);
        })
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        match &mut self.watch {
            Some(watch) if watch.is_waiting() => watch.accept(token, &mut self.matcher),
            _ => self.matcher.accept(token),
        }
    }

    fn reset(&mut self) {
        self.matcher.reset();
        if let Some(watch) = &mut self.watch {
            watch.reset();
        }
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
