//! Rotary positions: the frequencies that a model and a context's options lead to.

use super::step::Rotation;
use crate::Pos;
use crate::model::spec::{Cache, Rope, RopeScaling, RopeTraining};
use hearth_base::Result;
use hearth_base::sys::try_resize;
use hearth_cpu::{KvLayer, RopePairs};
use std::f64::consts::TAU;

/// Changes to the model's own position scaling; `None` keeps the model's value.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeOptions {
    pub scaling: Option<RopeScaling>,
    pub base: Option<f32>,
    /// The factor on positions.
    pub scale: Option<f32>,
    /// How much of YaRN's correction applies: 1 under YaRN scaling, otherwise 0.
    pub yarn_mix: Option<f32>,
    /// The factor on rotated values when `yarn_mix` is 0.
    pub yarn_magnitude: Option<f32>,
    /// Pairs that turn more often than this in the original context keep their frequency.
    pub yarn_fast_turns: Option<f32>,
    /// Pairs that turn less often than this are scaled in full.
    pub yarn_slow_turns: Option<f32>,
    pub yarn_original_context: Option<usize>,
}

pub struct Rotary {
    /// Radians per position, for each pair.
    frequencies: Vec<f64>,
    magnitude: f32,
    pairs: RopePairs,
}

impl Rotary {
    pub fn new(rope: &Rope, trained: &RopeTraining, options: &RopeOptions, sequence_length: usize) -> Self {
        let scaling = options.scaling.unwrap_or(trained.scaling);
        let chosen_scale = if scaling == RopeScaling::None { 1.0 } else { options.scale.unwrap_or(trained.scale) };
        let (base, scale) = match rope.fixed_scale {
            Some(scale) => (f64::from(rope.base), f64::from(scale)),
            None => (f64::from(options.base.unwrap_or(rope.base)), f64::from(chosen_scale)),
        };
        let mix = f64::from(options.yarn_mix.unwrap_or(if scaling == RopeScaling::Yarn { 1.0 } else { 0.0 }));
        let magnitude = match mix == 0.0 {
            true => options.yarn_magnitude.unwrap_or(1.0),
            false => (1.0 - 0.1 * scale.ln()) as f32,
        };

        let context = options.yarn_original_context.unwrap_or(trained.original_context) as f64;
        let half = rope.dims / 2;
        let pair_that_turns = |turns: f32| half as f64 * (context / (TAU * f64::from(turns))).log(base);
        let first = pair_that_turns(options.yarn_fast_turns.unwrap_or(32.0)).floor().max(0.0);
        let last = pair_that_turns(options.yarn_slow_turns.unwrap_or(1.0)).ceil().min(rope.dims as f64 - 1.0);
        let divisors =
            if sequence_length > trained.original_context { &rope.long_factors } else { &rope.short_factors };
        let frequency = |pair: usize| {
            if rope.sections.is_some_and(|sections| !follows_text(pair, sections)) {
                return 0.0;
            }
            let natural =
                base.powf(-(pair as f64) / half as f64) / divisors.as_ref().map_or(1.0, |by| f64::from(by[pair]));
            let unscaled = if mix == 0.0 {
                0.0
            } else {
                mix * (1.0 - ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0))
            };
            natural * (unscaled + (1.0 - unscaled) * scale)
        };
        Self {
            frequencies: (0..half).map(frequency).collect(),
            magnitude: magnitude * trained.magnitude,
            pairs: rope.pairs,
        }
    }

    /// The cosines and sines for one position, or for a move by that distance.
    pub fn turn(&self, distance: Pos, magnitude: f32, table: &mut [[f32; 2]]) {
        for (entry, frequency) in table.iter_mut().zip(&self.frequencies) {
            let (sin, cos) = (f64::from(distance) * frequency).sin_cos();
            *entry = [cos as f32 * magnitude, sin as f32 * magnitude];
        }
    }

    pub fn fill(&self, positions: &[Pos], rotation: &mut Rotation) -> Result<()> {
        (rotation.len, rotation.pairs) = (self.frequencies.len(), self.pairs);
        try_resize(&mut rotation.table, positions.len() * rotation.len, [0.0; 2])?;
        for (&pos, table) in positions.iter().zip(rotation.table.chunks_exact_mut(rotation.len)) {
            self.turn(pos, self.magnitude, table);
        }
        Ok(())
    }

    /// Turns stored keys on by the distances that their cells have moved.
    pub fn shift_keys(&self, cache: &mut KvLayer, shape: &Cache, shifts: &[(usize, Pos)]) {
        let (mut key, mut table) = (vec![0.0; shape.kv_heads * shape.key_dim], vec![[0.0; 2]; self.frequencies.len()]);
        for alike in shifts.chunk_by(|a, b| a.1 == b.1) {
            self.turn(alike[0].1, 1.0, &mut table);
            for &(cell, _) in alike {
                cache.load_key(cell, &mut key);
                hearth_cpu::rope(&mut key, shape.key_dim, &table, self.pairs);
                cache.store_key(cell, &key);
            }
        }
    }
}

/// Whether a pair belongs to one of the three interleaved axes on which text has a position.
fn follows_text(pair: usize, sections: [usize; 4]) -> bool {
    let slot = pair % sections.iter().sum::<usize>();
    slot / 3 < sections[slot % 3]
}
