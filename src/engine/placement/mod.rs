//! Decides what lives on the GPU. Pure policy over byte counts: nothing here knows a device or a model.
//!
//! A *unit* is the piece of an FFN that can be placed alone: a neuron, or a whole expert. Its *heat* is the share of
//! tokens for which it is computed.

mod cost;
mod rebalance;
mod solve;

pub use cost::Rates;
pub use rebalance::{Move, Rebalancer};
pub use solve::{offload, solve};

use hearth_base::{Error, Result, bail, settings};
use std::str::FromStr;

/// The share of neurons that PowerInfer's predictors select, at the low end of their published rates.
pub const GUESSED_DENSITY: f32 = 0.25;

/// What one layer takes on the GPU.
#[derive(Clone, Debug, Default)]
pub struct LayerFootprint {
    /// Read for every token: attention, norms and the predictor or router; all of a dense layer.
    pub fixed_bytes: u64,
    pub kv_bytes: u64,
    pub unit_bytes: u64,
    /// One entry for each unit; empty for a dense layer.
    pub heat: Vec<f32>,
    /// Costs an exchange even when it is wholly on the GPU, as the host routes its experts or keeps its state.
    pub always_waits: bool,
}

impl LayerFootprint {
    pub fn units(&self) -> usize {
        self.heat.len()
    }

    fn bytes_of(&self, units: usize) -> u64 {
        self.unit_bytes.saturating_mul(units as u64)
    }

    /// What the layer takes before any unit is placed.
    fn base_bytes(&self) -> u64 {
        self.fixed_bytes.saturating_add(self.kv_bytes)
    }
}

/// What a model and one context would take on the GPU.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub layers: Vec<LayerFootprint>,
    pub head_bytes: u64,
    /// Needed once as soon as anything runs on the GPU.
    pub scratch_bytes: u64,
    /// Whether the heat was measured rather than guessed.
    pub profiled: bool,
    /// This many layers, from the first, must stay on the CPU: the last of them needs a kernel that does not exist.
    pub cpu_only_layers: usize,
    pub cpu_only_head: bool,
}

impl Footprint {
    /// Replaces the guessed heat with what [`profile::load`](crate::profile::load) found, if anything.
    pub fn set_heat(&mut self, profile: Option<Vec<Vec<f32>>>) {
        let Some(profile) = profile else { return };
        if profile.iter().map(Vec::len).eq(self.layers.iter().map(LayerFootprint::units)) {
            self.layers.iter_mut().zip(profile).for_each(|(layer, heat)| layer.heat = heat);
            self.profiled = true;
        }
    }
}

/// Heat for a layer without a profile, falling with the unit's index and averaging `density`.
///
/// Which units are hot is unknown, and the [`Rebalancer`] finds out. How skewed they are is what decides the size of
/// the hot set, so the curve follows the PowerInfer paper, where 43% of the neurons give 80% of the activations.
pub fn guess_heat(units: usize, density: f32) -> Vec<f32> {
    let power = (1.0 / density - 1.0).clamp(0.0, 2.0);
    let heat = |unit| density * (power + 1.0) * (1.0 - (unit as f32 + 0.5) / units as f32).powf(power);
    (0..units).map(heat).collect()
}

/// What [`solve`] aims for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// The least estimated time per token.
    #[default]
    Auto,
    /// As many layers as fit, then the hottest units, whatever the exchanges cost.
    Fill,
}

impl Policy {
    pub fn from_settings() -> Result<Self> {
        Ok(settings::parse("HEARTH_PLACEMENT")?.unwrap_or_default())
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "fill" => Ok(Self::Fill),
            _ => bail!("expected auto or fill"),
        }
    }
}

/// Where everything runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// This layer and all after it run on the GPU, so the residual stream crosses over only once.
    pub first_gpu_layer: usize,
    pub head_on_gpu: bool,
    /// Each layer's units on the GPU, ascending. A GPU layer that lacks any is split, even if it has none.
    pub hot: Vec<Vec<u32>>,
}

impl Plan {
    pub fn cpu_only(layers: usize) -> Self {
        Self { first_gpu_layer: layers, head_on_gpu: false, hot: vec![Vec::new(); layers] }
    }

    pub fn uses_gpu(&self) -> bool {
        self.head_on_gpu || self.first_gpu_layer < self.hot.len()
    }

    /// Whether both sides work on the layer, which costs an exchange for every token.
    pub fn is_split(&self, footprint: &Footprint, layer: usize) -> bool {
        layer >= self.first_gpu_layer && self.hot[layer].len() < footprint.layers[layer].units()
    }

    /// All that the plan takes on the GPU.
    pub fn bytes(&self, footprint: &Footprint) -> u64 {
        self.weight_bytes(footprint) + self.context_bytes(footprint)
    }

    /// The part that a model's contexts share.
    pub fn weight_bytes(&self, footprint: &Footprint) -> u64 {
        let layers = footprint.layers.iter().zip(&self.hot).skip(self.first_gpu_layer);
        let head = if self.head_on_gpu { footprint.head_bytes } else { 0 };
        head + layers.map(|(layer, hot)| layer.fixed_bytes + layer.bytes_of(hot.len())).sum::<u64>()
    }

    /// The part that each context needs for itself.
    pub fn context_bytes(&self, footprint: &Footprint) -> u64 {
        let scratch = if self.uses_gpu() { footprint.scratch_bytes } else { 0 };
        scratch + footprint.layers[self.first_gpu_layer..].iter().map(|layer| layer.kv_bytes).sum::<u64>()
    }

    /// The plan for one more context, whose `footprint` has its own KV and scratch sizes. It uses the weights that
    /// this plan placed, in as many layers as `remaining` bytes can hold a KV cache for.
    pub fn share(&self, footprint: &Footprint, remaining: u64) -> Self {
        let mut plan = Self::cpu_only(self.hot.len());
        let Some(mut spare) = remaining.checked_sub(footprint.scratch_bytes) else { return plan };
        plan.head_on_gpu = self.head_on_gpu;
        for layer in (self.first_gpu_layer.max(footprint.cpu_only_layers)..self.hot.len()).rev() {
            let Some(left) = spare.checked_sub(footprint.layers[layer].kv_bytes) else { break };
            spare = left;
            plan.first_gpu_layer = layer;
            plan.hot[layer].clone_from(&self.hot[layer]);
        }
        plan
    }
}

#[cfg(test)]
mod tests;
