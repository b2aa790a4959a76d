//! Turns a row of logits into a token.
//!
//! A [`Sampler`] reshapes, trims or chooses among [`Candidates`]; a [`Chain`] runs several in turn.
//! Each sampler has a file and a constructor of its own. The order and width of the arithmetic are
//! part of the contract: the same logits and seed must give the tokens that llama.cpp gives.

mod adaptive_p;
mod breakers;
mod candidates;
mod chain;
mod dist;
mod dry;
mod grammar;
mod greedy;
mod infill;
mod logit_bias;
mod min_p;
mod mirostat;
mod mirostat_v2;
mod penalties;
mod random;
mod ranking;
mod temp;
mod temp_ext;
#[cfg(test)]
mod tests;
mod top_k;
mod top_n_sigma;
mod top_p;
mod typical;
mod xtc;

use std::ffi::CStr;

use hearth_base::Result;

pub use adaptive_p::adaptive_p;
pub use breakers::Breakers;
pub use candidates::{Candidate, Candidates};
pub use chain::Chain;
pub use dist::{dist, dist_sparing_draws};
pub use dry::{DrySettings, dry};
pub use grammar::grammar;
pub use greedy::greedy;
pub use infill::infill;
pub use logit_bias::logit_bias;
pub use min_p::min_p;
pub use mirostat::mirostat;
pub use mirostat_v2::mirostat_v2;
pub use penalties::penalties;
pub use random::RANDOM_SEED;
pub use temp::temp;
pub use temp_ext::temp_ext;
pub use top_k::top_k;
pub use top_n_sigma::{top_n_sigma, top_n_sigma_sorting};
pub use top_p::top_p;
pub use typical::typical;
pub use xtc::xtc;

use crate::Token;

/// One stage of sampling.
pub trait Sampler: Send {
    /// The name that llama.cpp gives this stage; it starts with `?` when the settings turn it off.
    fn name(&self) -> &'static CStr;

    /// Changes, trims or selects among `candidates`, which may be empty or hold any floats.
    fn apply(&mut self, candidates: &mut Candidates) -> Result<()>;

    /// Learns that `token` became part of the text.
    fn accept(&mut self, _token: Token) -> Result<()> {
        Ok(())
    }

    /// Forgets the accepted tokens and restarts the random sequence.
    fn reset(&mut self) {}

    /// An independent sampler that carries on from the same point.
    fn fork(&self) -> Box<dyn Sampler>;

    /// The seed that replays this sampler's choices, if it reports one.
    fn seed(&self) -> Option<u32> {
        None
    }
}

/// Stands in for a sampler whose settings make it do nothing.
#[derive(Clone)]
struct Disabled(&'static CStr);

impl Sampler for Disabled {
    fn name(&self) -> &'static CStr {
        self.0
    }

    fn apply(&mut self, _candidates: &mut Candidates) -> Result<()> {
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        Box::new(self.clone())
    }
}
