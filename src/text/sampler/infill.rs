//! Candidate pruning for fill-in-the-middle.

use std::ffi::CStr;
use std::sync::Arc;

use hearth_base::{Result, err};

use super::candidates::clear_with_room;
use super::{Candidate, Candidates, Sampler};
use crate::vocab::Vocab;

/// Text less likely than this, after pooling, is dropped.
const MIN_TEXT_PROBABILITY: f32 = 0.2;

/// Ends the text readily, and otherwise keeps only likely continuations, after pooling the
/// probability of tokens that start with one another. Meant to follow top-k and top-p.
pub fn infill(vocab: Arc<Vocab>) -> Box<dyn Sampler> {
    Box::new(Infill { vocab, by_text: Vec::new(), extensions: Vec::new() })
}

struct Infill {
    vocab: Arc<Vocab>,
    /// Positions of the candidates, ordered by their text.
    by_text: Vec<usize>,
    extensions: Vec<usize>,
}

impl Infill {
    fn ends_text(&self, candidate: &Candidate) -> bool {
        self.vocab.is_eog(candidate.id)
    }

    fn mass(&self, candidates: &Candidates, ending: bool) -> f32 {
        let chosen = candidates.iter().filter(|candidate| self.ends_text(candidate) == ending);
        chosen.map(|candidate| candidate.p).sum()
    }

    /// Drops text below `threshold` and renormalises; returns how many text tokens are left.
    fn drop_unlikely_text(&self, candidates: &mut Candidates, threshold: f32) -> usize {
        candidates.retain(|candidate| candidate.p >= threshold || self.ends_text(candidate));
        candidates.normalize();
        candidates.iter().filter(|candidate| !self.ends_text(candidate)).count()
    }

    /// Of a token and one that starts with it, the likelier takes the other's probability. Tokens
    /// that extend a text are neighbours in text order, so not all pairs need comparing.
    fn pool_prefixes(&mut self, list: &mut [Candidate]) -> Result<()> {
        let text = |candidate: &Candidate| self.vocab.token_to_piece(candidate.id, 0, false).unwrap_or_default();
        let is_live = |candidate: &Candidate| candidate.logit > f32::NEG_INFINITY;
        clear_with_room(&mut self.by_text, list.len())?;
        clear_with_room(&mut self.extensions, list.len())?;
        self.by_text.extend(0..list.len());
        self.by_text.sort_unstable_by_key(|&index| text(&list[index]));
        for stem in 0..list.len() {
            let prefix = text(&list[stem]);
            if prefix.is_empty() || !is_live(&list[stem]) {
                continue;
            }
            let first = self.by_text.partition_point(|&index| text(&list[index]) < prefix);
            let neighbours = self.by_text[first..].iter().copied();
            let extending = neighbours.take_while(|&index| text(&list[index]).starts_with(prefix));
            self.extensions.clear();
            self.extensions.extend(extending.filter(|&index| index != stem && is_live(&list[index])));
            self.extensions.sort_unstable();
            for &other in &self.extensions {
                let stem_loses = list[other].p > list[stem].p;
                let (winner, loser) = if stem_loses { (other, stem) } else { (stem, other) };
                list[winner].p += std::mem::take(&mut list[loser].p);
                list[loser].logit = f32::NEG_INFINITY;
                if stem_loses {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Leaves the end-of-turn token as the only candidate.
    fn force_end(&self, candidates: &mut Candidates) -> Result<()> {
        let end = self.vocab.eot().or(self.vocab.eos());
        let id = end.ok_or_else(|| err!("infill needs an end-of-text token in the vocabulary"))?;
        candidates.truncate(1);
        candidates[0] = Candidate { id, logit: 1.0, ..candidates[0] };
        Ok(())
    }
}

impl Sampler for Infill {
    fn name(&self) -> &'static CStr {
        c"infill"
    }

    fn apply(&mut self, candidates: &mut Candidates) -> Result<()> {
        if candidates.is_empty() {
            return Ok(());
        }
        candidates.sorted_softmax();
        if 3.0 * self.mass(candidates, true) * candidates.len() as f32 > self.mass(candidates, false) {
            self.drop_unlikely_text(candidates, f32::INFINITY);
            return Ok(());
        }
        self.pool_prefixes(candidates)?;
        if !candidates.iter().any(|c| c.p >= MIN_TEXT_PROBABILITY && !self.ends_text(c)) {
            return self.force_end(candidates);
        }
        let texts = self.drop_unlikely_text(candidates, MIN_TEXT_PROBABILITY);
        self.drop_unlikely_text(candidates, 1.0 / (texts + 1) as f32);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Sampler> {
        infill(self.vocab.clone())
    }
}
