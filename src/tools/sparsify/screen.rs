//! A screened head: every logit is estimated from a low-bit copy, and only the highest are computed.

use super::Lab;
use super::algebra::{Dense, covariance, multiply};
use super::estimator::{Estimator, Feedback, Frame, Workspaces};
use super::judge::{Known, Quality};
use super::output::Edits;
use hearth::model::sparsified::SHORTLIST_KEY;
use hearth_base::{Result, info};
use hearth_cpu::Shortlist;

/// The copy's bits, and the parts of the vocabulary to try as a shortlist.
const CHOICES: [(usize, [usize; 3]); 2] = [(2, [48, 16, 6]), (4, [192, 48, 16])];
/// Samplers look at this many tokens, whatever the KL divergence says of them.
const SHORTEST_LIST: usize = 256;
/// The most of the budget that the head may take.
const MOST_OF_BUDGET: f64 = 0.3;
/// The share of the model's bytes that the last of the budget buys in the layers. A screen must do better.
const WORTH_OF_BUDGET: f64 = 0.1;
/// Tokens to calibrate the copy's outputs on, and to try each choice on.
const TOKENS: usize = 1024;

pub struct Screen {
    estimator: Estimator,
    pub shortlist: usize,
    /// What it reads for a token, and what it costs.
    pub bytes: usize,
    pub kl: f64,
}

impl Screen {
    /// The best screen, if any is worth its share of the budget. `seen` holds samples of the head's input.
    pub fn choose(lab: &mut Lab<'_>, seen: &Dense, budget: f64) -> Result<Option<Self>> {
        const STAGE: &str = "screening the head";
        let (team, head, mut workspaces) = (lab.team, lab.judge.head(), Workspaces::default());
        let (vocab, row_bytes, whole) = (head.rows, head.row_bytes(), head.data.len());
        let price = WORTH_OF_BUDGET * lab.runner.context.model().bytes() as f64 / budget;
        let shortlists = |parts: [usize; 3]| parts.map(|part| (vocab / part).max(SHORTEST_LIST));
        let saves = |&(bits, parts): &(usize, _)| {
            vocab * head.cols * bits / 8 + shortlists(parts)[0] * row_bytes < whole * 3 / 4
        };
        let choices = Vec::from_iter(CHOICES.into_iter().filter(saves));
        if choices.is_empty() || !head.cols.is_multiple_of(32) {
            return Ok(None);
        }
        let steps = 2 * choices.len() as u64;
        (lab.progress)(STAGE, 0, steps);
        let frame = Frame::of(head);
        let scaled = Dense { cols: seen.cols, values: frame.scaled(&seen.values) };
        let feedback = Feedback::new(team, &covariance(team, &mut workspaces.rows, &scaled));
        let (mut best, mut least) = (None, whole as f64);
        for (index, (bits, parts)) in (0..).zip(choices) {
            let head = lab.judge.head();
            if (vocab * head.cols * bits / 8) as f64 >= least {
                break;
            }
            let mut copy = [Estimator::low_bit(team, head, Some(&frame), &feedback, bits)];
            let samples = &seen.values[..seen.len().min(TOKENS) * seen.cols];
            Estimator::calibrate(&mut copy, team, &mut workspaces, head, samples, None)?;
            (lab.progress)(STAGE, 2 * index + 1, steps);
            let ([estimator], mut chosen) = (copy, None);
            for (shortlist, kl) in shortlists(parts).into_iter().zip(try_out(lab, &estimator, shortlists(parts))) {
                let bytes = estimator.bytes() + shortlist * row_bytes;
                info!("a {bits}-bit screen with a shortlist of {shortlist} reads {bytes} bytes, at a KL of {kl:.5}");
                if kl <= MOST_OF_BUDGET * budget && bytes as f64 + price * kl < least {
                    (least, chosen) = (bytes as f64 + price * kl, Some((shortlist, bytes, kl)));
                }
            }
            best = chosen.map(|(shortlist, bytes, kl)| Self { estimator, shortlist, bytes, kl }).or(best);
            (lab.progress)(STAGE, 2 * index + 2, steps);
        }
        (lab.progress)(STAGE, steps, steps);
        Ok(best)
    }

    pub fn describe(&self) -> String {
        format!("a {} screen, and about {} rows computed exactly", self.estimator.describe(), self.shortlist)
    }

    pub fn store<'a>(&'a self, edits: &mut Edits<'a>) {
        self.estimator.store("output_screen", 0.0, edits);
        edits.metadata.push((SHORTLIST_KEY.into(), (self.shortlist as u32).into()));
    }
}

/// The KL divergence with each of the shortlists, which ascend.
fn try_out(lab: &mut Lab<'_>, estimator: &Estimator, shortlists: [usize; 3]) -> [f64; 3] {
    let (mut totals, mut workspaces, mut list) = ([Quality::default(); 3], Workspaces::default(), Shortlist::default());
    for known @ Known { hidden, .. } in &lab.tuning {
        if totals[0].tokens >= TOKENS - 32 {
            break;
        }
        let exact = multiply(lab.team, &mut workspaces.rows, &hidden.values, lab.judge.head());
        let estimates = estimator.apply(lab.team, &mut workspaces, &hidden.values);
        for (total, shortlist) in totals.iter_mut().zip(shortlists) {
            let mut logits = estimates.values.clone();
            for (logits, exact) in logits.chunks_exact_mut(exact.cols).zip(exact.rows()) {
                list.of(logits, shortlist).iter().for_each(|&row| logits[row as usize] = exact[row as usize]);
            }
            lab.judge.finish(&mut logits);
            *total += lab.judge.compare(lab.team, known, &logits);
        }
    }
    totals.map(|total| total.kl())
}
