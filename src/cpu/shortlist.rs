//! Choosing the rows of the head to compute exactly.

use crate::ffn::reaching;

/// The positions of the highest scores. It stops allocating once it has seen a row.
#[derive(Default)]
pub struct Shortlist {
    sample: Vec<f32>,
    positions: Vec<u32>,
}

impl Shortlist {
    /// About `count` positions, ascending. No score that is left out is as high as one that is in.
    pub fn of(&mut self, scores: &[f32], count: usize) -> &[u32] {
        // A sample with some 64 scores above the bar finds it to within an eighth of `count`.
        let stride = if count < scores.len() { (count / 64) | 1 } else { 1 };
        self.sample.clear();
        self.sample.extend(scores.iter().step_by(stride));
        let rank = (count / stride).clamp(1, self.sample.len()) - 1;
        let least = *self.sample.select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1;
        self.positions.clear();
        self.positions.reserve(scores.len());
        for (mut word, first) in reaching(scores, least).zip((0..).step_by(64)) {
            while word != 0 {
                self.positions.push(first + word.trailing_zeros());
                word &= word - 1;
            }
        }
        &self.positions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortlist_holds_the_highest_scores_and_about_as_many_as_asked() {
        let (mut rng, mut shortlist) = (fastrand::Rng::with_seed(1), Shortlist::default());
        for (len, count) in [(1, 1), (50, 7), (70, 900), (1000, usize::MAX), (50_257, 2048)] {
            let scores = Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
            let listed = shortlist.of(&scores, count);
            let least = listed.iter().map(|&position| scores[position as usize]).fold(f32::MAX, f32::min);
            assert!((0..len as u32).filter(|&position| scores[position as usize] >= least).eq(listed.iter().copied()));
            assert!(listed.len().abs_diff(count.min(len)) <= count.min(len) / 3, "{} of {len}", listed.len());
        }
    }
}
