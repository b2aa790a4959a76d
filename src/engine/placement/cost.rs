//! The time model. Generation is bound by memory, so time is bytes read over bandwidth, plus exchanges.

use super::{Footprint, LayerFootprint, Plan};

/// The speeds that placement assumes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    pub gpu_bytes_per_second: f64,
    pub cpu_bytes_per_second: f64,
    /// One trip from the GPU to the host and back, the wait included.
    pub exchange_seconds: f64,
}

impl Default for Rates {
    /// Assumed, for a mid-range card beside two channels of desktop memory.
    fn default() -> Self {
        Self { gpu_bytes_per_second: 500e9, cpu_bytes_per_second: 40e9, exchange_seconds: 30e-6 }
    }
}

impl Rates {
    pub(super) fn read(&self, bytes: f64, on_gpu: bool) -> f64 {
        bytes / if on_gpu { self.gpu_bytes_per_second } else { self.cpu_bytes_per_second }
    }

    /// A layer without its units, with the KV cache half full.
    pub(super) fn base(&self, layer: &LayerFootprint, on_gpu: bool) -> f64 {
        self.read(layer.fixed_bytes as f64 + layer.kv_bytes as f64 / 2.0, on_gpu)
    }

    /// Units whose heat sums to `heat`.
    pub(super) fn units(&self, layer: &LayerFootprint, heat: f64, on_gpu: bool) -> f64 {
        self.read(heat * layer.unit_bytes as f64, on_gpu)
    }

    /// All of a layer's units, on the GPU.
    pub(super) fn whole(&self, layer: &LayerFootprint, heat: f64) -> f64 {
        self.units(layer, heat, true) + if layer.always_waits { self.exchange_seconds } else { 0.0 }
    }

    /// The two sides of a split layer work at once, so the slower one counts.
    pub(super) fn split(&self, layer: &LayerFootprint, hot: f64, cold: f64) -> f64 {
        self.units(layer, hot, true).max(self.units(layer, cold, false)) + self.exchange_seconds
    }
}

impl Plan {
    /// The estimated time to generate one token.
    pub fn seconds_per_token(&self, footprint: &Footprint, rates: &Rates) -> f64 {
        let crossing = if self.uses_gpu() { rates.exchange_seconds } else { 0.0 };
        let layers = footprint.layers.iter().enumerate().map(|(index, layer)| {
            let (on_gpu, (hot, all)) = (index >= self.first_gpu_layer, self.heat(footprint, index));
            let units = match (self.is_split(footprint, index), on_gpu) {
                (true, _) => rates.split(layer, hot, all - hot),
                (false, true) => rates.whole(layer, all),
                (false, false) => rates.units(layer, all, false),
            };
            rates.base(layer, on_gpu) + units
        });
        crossing + layers.sum::<f64>() + rates.read(footprint.head_bytes as f64, self.head_on_gpu)
    }

    /// How many of a layer's units are computed for an average token: on the GPU, and in all.
    pub fn heat(&self, footprint: &Footprint, layer: usize) -> (f64, f64) {
        let heat = &footprint.layers[layer].heat;
        let hot = self.hot[layer].iter().map(|&unit| f64::from(heat[unit as usize]));
        (hot.fold(0.0, |sum, heat| sum + heat), heat.iter().copied().map(f64::from).sum())
    }
}
