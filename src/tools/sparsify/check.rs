//! Measuring the file that was written, as a user's program would run it.

use super::judge::{Judge, Known, Quality};
use crate::calibration::{Passage, Runner, is_large, spec_of};
use crate::profile::Census;
use hearth::Model;
use hearth_base::sys::pool::Team;
use hearth_base::{Progress, Result};
use std::sync::Arc;
use std::time::Instant;

pub struct Checked {
    pub quality: Quality,
    /// Weights read for a generated token.
    pub bytes: f64,
    /// The share of activations that the predictors found, if there are any.
    pub recall: Option<f64>,
}

/// Generates the passages token by token, against what the original made of them.
pub fn check(
    model: &Arc<Model>,
    team: &Team<'_>,
    judge: &mut Judge,
    passages: &[Known],
    progress: Progress,
) -> Result<Checked> {
    let (mut runner, mut quality) = (Runner::new(model, team.size(), false)?, Quality::default());
    let total = passages.iter().map(|known| known.passage.tokens.len() as u64 - 1).sum();
    let (mut logits, mut bytes, mut done) = (Vec::new(), 0, 0);
    for known @ Known { passage, .. } in passages {
        runner.begin(passage)?;
        logits.clear();
        logits.extend_from_slice(runner.feed(&passage.tokens[..1])?);
        runner.context.reset_timings();
        for token in passage.tokens[1..].chunks(1) {
            logits.extend_from_slice(runner.feed(token)?);
            done += 1;
            progress("checking", done, total);
        }
        bytes += runner.context.timings().generation.bytes;
        quality += judge.compare(team, known, &logits);
    }
    let mut recall = None;
    if Census::has_predictors(spec_of(model)) {
        let passages = Vec::from_iter(passages.iter().map(|known| known.passage.clone()));
        recall = Census::take(&mut runner, &passages, ("checking recall", progress))?.recall();
    }
    Ok(Checked { quality, bytes: bytes as f64 / total as f64, recall })
}

/// How a model generates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub tokens_per_second: f64,
    pub bytes: f64,
}

/// The best of a few turns for each of two models. They are loaded in turn, so that only one is in memory.
pub fn race(
    load: impl Fn(usize) -> Result<Arc<Model>>,
    passage: &Passage,
    threads: usize,
    progress: Progress,
) -> Result<[Pace; 2]> {
    const TURNS: [usize; 8] = [0, 1, 1, 0, 0, 1, 1, 0];
    let mut paces = [Pace::default(); 2];
    for (side, done) in TURNS.into_iter().zip(0..) {
        progress("timing", done, TURNS.len() as u64);
        let model = load(side)?;
        let mut runner = Runner::new(&model, threads, false)?;
        let (warm_up, rest) = passage.tokens.split_at(3);
        let timed = &rest[..rest.len().min(if is_large(&model) { 8 } else { 48 })];
        runner.begin(passage)?;
        warm_up.chunks(1).try_for_each(|token| runner.feed(token).map(drop))?;
        runner.context.reset_timings();
        let started = Instant::now();
        timed.chunks(1).try_for_each(|token| runner.feed(token).map(drop))?;
        let pace = &mut paces[side];
        pace.tokens_per_second = pace.tokens_per_second.max(timed.len() as f64 / started.elapsed().as_secs_f64());
        pace.bytes = runner.context.timings().generation.bytes as f64 / timed.len() as f64;
    }
    progress("timing", TURNS.len() as u64, TURNS.len() as u64);
    Ok(paces)
}
