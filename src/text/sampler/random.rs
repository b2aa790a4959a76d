//! Random draws that reproduce libstdc++'s distributions over a Mersenne Twister.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use rand_mt::Mt;

use super::Candidate;

/// The seed that asks for a fresh, unpredictable sequence (`LLAMA_DEFAULT_SEED`).
pub const RANDOM_SEED: u32 = u32::MAX;

const WORD_RANGE: f64 = (1u64 << 32) as f64;

#[derive(Clone)]
pub(super) struct Random {
    requested_seed: u32,
    seed: u32,
    twister: Box<Mt>,
}

impl Random {
    pub(super) fn new(requested_seed: u32) -> Self {
        let seed = if requested_seed == RANDOM_SEED { fresh_seed() } else { requested_seed };
        Self { requested_seed, seed, twister: Box::new(Mt::new(seed)) }
    }

    /// The same sequence from its start, or a new one if the seed was left to chance.
    pub(super) fn restarted(&self) -> Self {
        Self::new(self.requested_seed)
    }

    pub(super) fn seed(&self) -> u32 {
        self.seed
    }

    /// Uniform in [0, 1), from one word.
    pub(super) fn unit_f32(&mut self) -> f32 {
        (self.twister.next_u32() as f32 / WORD_RANGE as f32).min(1f32.next_down())
    }

    /// Uniform in [0, 1), from two words.
    pub(super) fn unit_f64(&mut self) -> f64 {
        let low = f64::from(self.twister.next_u32());
        let high = f64::from(self.twister.next_u32());
        ((low + high * WORD_RANGE) / (WORD_RANGE * WORD_RANGE)).min(1f64.next_down())
    }

    /// A position drawn in proportion to the probabilities. A lone candidate takes no draw.
    pub(super) fn pick(&mut self, candidates: &[Candidate]) -> Option<usize> {
        let last = candidates.len().checked_sub(1)?;
        if last == 0 {
            return Some(0);
        }
        let total: f64 = candidates.iter().map(|candidate| f64::from(candidate.p)).sum();
        let target = self.unit_f64();
        let shares = candidates.iter().map(|candidate| f64::from(candidate.p) / total);
        Some(first_reaching(shares, target).unwrap_or(last))
    }
}

/// The first position at which the running sum of `weights` reaches `target`.
pub(super) fn first_reaching(mut weights: impl Iterator<Item = f64>, target: f64) -> Option<usize> {
    let mut sum = 0.0;
    weights.position(|weight| {
        sum += weight;
        sum >= target
    })
}

/// Forked processes inherit the hasher's keys, so the process id and the time are mixed in.
fn fresh_seed() -> u32 {
    let entropy = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    (entropy % u64::from(RANDOM_SEED)) as u32
}
