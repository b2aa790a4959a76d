//! Firing probabilities and normal deviates.

use fastrand::Rng;
use std::sync::LazyLock;

const MAX_FIRING: f32 = 0.98;

/// Falling probabilities with a mean of `density`, whose top fifth holds `hot_share` of their sum.
pub fn power_law(len: usize, density: f32, hot_share: f32) -> Vec<f32> {
    let total = density * len as f32;
    let curve = |exponent: f32| -> Vec<f32> {
        let shape: Vec<_> = (0..len).map(|rank| ((rank as f32 + 0.5) / len as f32).powf(-exponent)).collect();
        let scaled = |scale: f32| shape.iter().map(move |value| (value * scale).min(MAX_FIRING));
        scaled(bisect(-40.0, 5.0, |log_scale| scaled(log_scale.exp()).sum::<f32>() < total).exp()).collect()
    };
    curve(bisect(0.0, 8.0, |exponent| curve(exponent)[..len / 5].iter().sum::<f32>() < hot_share * total))
}

fn bisect(mut low: f32, mut high: f32, too_low: impl Fn(f32) -> bool) -> f32 {
    for _ in 0..20 {
        let middle = low.midpoint(high);
        *(if too_low(middle) { &mut low } else { &mut high }) = middle;
    }
    low.midpoint(high)
}

/// The standard normal quantile, to within 5e-4 (Abramowitz and Stegun, formula 26.2.23).
pub fn quantile(probability: f32) -> f32 {
    let t = (-2.0 * probability.min(1.0 - probability).max(1e-30).ln()).sqrt();
    let tail =
        t - (2.515_517 + t * (0.802_853 + t * 0.010_328)) / (1.0 + t * (1.432_788 + t * (0.189_269 + t * 0.001_308)));
    tail.copysign(probability - 0.5)
}

/// The mean of `max(offset + z, 0)^2` over a standard normal `z`.
pub fn rectified_energy(offset: f32) -> f32 {
    const STEP: f32 = 0.05;
    let term = |z: f32| (offset + z).max(0.0).powi(2) * (-z * z / 2.0).exp();
    (-120..=120).map(|index| term(index as f32 * STEP)).sum::<f32>() * STEP / std::f32::consts::TAU.sqrt()
}

/// Fills `values` with normal deviates. A table of quantiles gives four for each random word.
pub fn fill_normal(random: &mut Rng, deviation: f32, values: &mut [f32]) {
    const LEN: usize = 1 << 13;
    static QUANTILES: LazyLock<Vec<f32>> =
        LazyLock::new(|| (0..LEN).map(|index| quantile((index as f32 + 0.5) / LEN as f32)).collect());
    let quantiles = &QUANTILES[..LEN];
    for four in values.chunks_mut(4) {
        let mut word = random.u64(..);
        for value in four {
            *value = quantiles[word as usize % LEN] * deviation;
            word >>= 16;
        }
    }
}
