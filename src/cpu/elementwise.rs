//! Element-wise operations and reductions on rows of activations.

use crate::simd::float::math::{exp, fold, map, tanh, times_sigmoid, zip_map};
use crate::simd::float::{LANES, Simd, Vector, vectorized};

/// `dst += src`. Like every operation on two slices here, it needs equal lengths.
pub fn add(dst: &mut [f32], src: &[f32]) {
    vectorized!(|simd| zip_map(
        simd,
        dst,
        src,
        #[inline(always)]
        |a, b| a + b
    ));
}

/// `dst += src * factor`.
pub fn add_scaled(dst: &mut [f32], src: &[f32], factor: f32) {
    vectorized!(|simd| {
        let factor = simd.splat(factor);
        zip_map(
            simd,
            dst,
            src,
            #[inline(always)]
            |a, b| b.mul_add(factor, a),
        );
    });
}

/// `dst *= src`.
pub fn mul(dst: &mut [f32], src: &[f32]) {
    vectorized!(|simd| zip_map(
        simd,
        dst,
        src,
        #[inline(always)]
        |a, b| a * b
    ));
}

/// `values *= factor`.
pub fn scale(values: &mut [f32], factor: f32) {
    vectorized!(|simd| map(
        simd,
        values,
        #[inline(always)]
        |x| x * simd.splat(factor)
    ));
}

/// The sum of the products of `a` and `b`.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let (a_whole, a_rest) = a.as_chunks::<LANES>();
    let (b_whole, b_rest) = b.as_chunks::<LANES>();
    vectorized!(|simd| {
        let mut sum = simd.splat(0.0);
        for (a, b) in a_whole.iter().zip(b_whole) {
            sum = simd.load(a).mul_add(simd.load(b), sum);
        }
        if !a_rest.is_empty() {
            sum = simd.load_partial(a_rest, 0.0).mul_add(simd.load_partial(b_rest, 0.0), sum);
        }
        sum.sum()
    })
}

/// Turns scores into probabilities. Scores that are all minus infinity give zeros.
pub fn softmax(values: &mut [f32]) {
    vectorized!(|simd| {
        let peak = fold(
            simd,
            values,
            f32::MIN,
            f32::MIN,
            #[inline(always)]
            |a, b| a.at_least(b),
        );
        let peak = simd.splat(peak.largest());
        map(
            simd,
            values,
            #[inline(always)]
            |x| exp(simd, x - peak),
        );
        let total = fold(
            simd,
            values,
            0.0,
            0.0,
            #[inline(always)]
            |a, b| a + b,
        )
        .sum();
        if total > 0.0 {
            map(
                simd,
                values,
                #[inline(always)]
                |x| x * simd.splat(1.0 / total),
            );
        }
    });
}

/// `1 / (1 + e^-x)` of each value.
pub fn sigmoid(values: &mut [f32]) {
    vectorized!(|simd| {
        map(
            simd,
            values,
            #[inline(always)]
            |x| times_sigmoid(simd, simd.splat(1.0), x),
        );
    });
}

/// Squeezes each value smoothly into `(-cap, cap)`: `cap * tanh(x / cap)`.
pub fn softcap(values: &mut [f32], cap: f32) {
    vectorized!(|simd| {
        let (cap, inverse) = (simd.splat(cap), simd.splat(1.0 / cap));
        map(
            simd,
            values,
            #[inline(always)]
            |x| cap * tanh(simd, x * inverse),
        );
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::float::on_every_unit;
    use crate::simd::float::testing::{Noise, assert_close};

    const LENGTHS: [usize; 7] = [0, 1, 15, 16, 17, 100, 577];

    #[test]
    fn arithmetic_matches_f64_at_ragged_lengths() {
        on_every_unit(|| {
            for length in LENGTHS {
                let mut noise = Noise::new(length as u64);
                let (a, b) = (noise.values(length, 4.0), noise.values(length, 4.0));
                let pairs = || a.iter().zip(&b).map(|(&a, &b)| (f64::from(a), f64::from(b)));
                let mut ours = a.clone();
                add(&mut ours, &b);
                mul(&mut ours, &b);
                scale(&mut ours, 0.5);
                add_scaled(&mut ours, &a, -3.0);
                assert_close(&ours, pairs().map(|(a, b)| (a + b) * b * 0.5 - 3.0 * a), 3e-6);
                assert_close(&[dot(&a, &b)], [pairs().map(|(a, b)| a * b).sum()], 1e-4);
            }
        });
    }

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        on_every_unit(|| {
            let inputs: Vec<f32> = (-8600..8800).map(|i| i as f32 / 100.0).collect();
            let mut ours = inputs.clone();
            vectorized!(|simd| map(simd, &mut ours, |x| exp(simd, x)));
            for (&x, &y) in inputs.iter().zip(&ours) {
                assert!((f64::from(y) / f64::from(x).exp() - 1.0).abs() < 3e-7, "exp({x}) = {y}");
            }
            let mut edges = [f32::NEG_INFINITY, -100.0, 0.0, 100.0, f32::INFINITY, f32::NAN];
            vectorized!(|simd| map(simd, &mut edges, |x| exp(simd, x)));
            assert_eq!(edges[..5], [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]);
            assert!(edges[5].is_nan());
        });
    }

    #[test]
    fn softmax_matches_f64_and_survives_extremes() {
        on_every_unit(|| {
            for length in LENGTHS {
                let scores = Noise::new(7).values(length, 9.0);
                let total: f64 = scores.iter().map(|&x| f64::from(x).exp()).sum();
                let mut ours = scores.clone();
                softmax(&mut ours);
                assert_close(&ours, scores.iter().map(|&x| f64::from(x).exp() / total), 1e-6);
            }
            let mut huge = [3e38, f32::NEG_INFINITY, 3e38];
            softmax(&mut huge);
            assert_eq!(huge, [0.5, 0.0, 0.5]);
            let mut nothing = [f32::NEG_INFINITY; 3];
            softmax(&mut nothing);
            assert_eq!(nothing, [0.0; 3]);
        });
    }

    #[test]
    fn sigmoid_and_softcap_match_f64() {
        on_every_unit(|| {
            for range in [0.01, 20.0, 3000.0] {
                let inputs = Noise::new(3).values(333, range);
                let wide = || inputs.iter().map(|&x| f64::from(x));
                let mut ours = inputs.clone();
                sigmoid(&mut ours);
                assert_close(&ours, wide().map(|x| 1.0 / (1.0 + (-x).exp())), 3e-7);
                let mut ours = inputs.clone();
                softcap(&mut ours, 30.0);
                assert_close(&ours, wide().map(|x| 30.0 * (x / 30.0).tanh()), 1e-6);
            }
        });
    }
}
