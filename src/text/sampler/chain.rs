//! Samplers run one after another.

use std::ffi::CStr;

use hearth_base::Result;

use super::{Candidate, Candidates, Sampler};
use crate::Token;

/// A sequence of samplers whose last stage selects the token, such as
/// `Chain::new(vec![top_k(40), temp(0.8), dist(seed)])`.
pub struct Chain {
    stages: Vec<Box<dyn Sampler>>,
    buffer: Vec<Candidate>,
}

impl Chain {
    /// A chain that runs `stages` in order.
    pub fn new(stages: Vec<Box<dyn Sampler>>) -> Self {
        Self { stages, buffer: Vec::new() }
    }

    /// Chooses a token from one logit per token, and accepts it.
    pub fn sample(&mut self, logits: &[f32]) -> Result<Token> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut candidates = Candidates::from_logits(logits, &mut buffer)?;
        self.apply(&mut candidates)?;
        let token = candidates.choice()?;
        self.buffer = buffer;
        self.accept(token)?;
        Ok(token)
    }
}

impl Sampler for Chain {
    fn name(&self) -> &'static CStr {
        c"chain"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        self.stages.iter_mut().try_for_each(|stage| stage.apply(candidates))
    }

    /// Every stage sees the token even if one refuses it; the first refusal is returned.
    fn accept(&mut self, token: Token) -> Result<()> {
        let mut outcome = Ok(());
        for stage in &mut self.stages {
            outcome = outcome.and(stage.accept(token));
        }
        outcome
    }

    fn reset(&mut self) {
        self.stages.iter_mut().for_each(|stage| stage.reset());
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(Self::new(self.stages.iter().map(|stage| stage.fork()).collect()))
    }

    fn seed(&self) -> Option<u32> {
        self.stages.iter().rev().find_map(|stage| stage.seed())
    }
}
