//! Fixed offsets for chosen tokens.

use std::ffi::CStr;

use hearth_base::Result;
use rustc_hash::FxHashMap;

use super::{Candidates, Disabled, Sampler};
use crate::Token;

/// Adds each bias to its token's logit. An empty list turns it off.
///
/// As in llama.cpp, a token listed twice gets every bias while the candidates are in token order,
/// and only the first once it has moved.
pub fn logit_bias(biases: Vec<(Token, f32)>) -> Box<dyn Sampler> {
    if biases.is_empty() {
        return Box::new(Disabled(c"?logit-bias"));
    }
    let first_bias = biases.iter().rev().copied().collect();
    Box::new(LogitBias { biases, first_bias })
}

#[derive(Clone)]
struct LogitBias {
    biases: Vec<(Token, f32)>,
    first_bias: FxHashMap<Token, f32>,
}

impl Sampler for LogitBias {
    fn name(&self) -> &'static CStr {
        c"logit-bias"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        let mut some_moved = false;
        for &(token, bias) in &self.biases {
            if candidates.is_in_place(token) {
                candidates[token as usize].logit += bias;
            } else {
                some_moved = true;
            }
        }
        if some_moved {
            for (index, candidate) in candidates.iter_mut().enumerate() {
                if candidate.id as usize != index
                    && let Some(bias) = self.first_bias.get(&candidate.id)
                {
                    candidate.logit += bias;
                }
            }
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
