//! Transcendental functions on vectors, and loops that apply a vector function to slices.

use super::{LANES, Simd, Vector};

/// Evaluates a polynomial whose coefficients are given from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::V, coefficients: [f32; N]) -> S::V {
    let mut value = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, simd.splat(coefficient));
    }
    value
}

/// `e^x` to about two units in the last place; exactly 0 below -88, infinite above 88.4.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::V) -> S::V {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the lowest bits; 127 more is the
    // bias of the exponent field.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first so short that its product with the power is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // Fitted for the least relative error on [-ln 2 / 2, ln 2 / 2].
    const SERIES: [f32; 6] = [0.008_290_229, 0.041_898_392, 0.166_676_4, 0.499_991_45, 0.999_999_7, 1.0];

    let x = x.at_least(simd.splat(-88.0)).at_most(simd.splat(89.0));
    let rounded = x.mul_add(simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER));
    let power = rounded - simd.splat(ROUNDER);
    let rest = power.mul_add(simd.splat(-LN_2_HIGH), x);
    let rest = power.mul_add(simd.splat(-LN_2_LOW), rest);
    polynomial(simd, rest, SERIES) * rounded.low_bits_as_exponent()
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(simd: S, numerator: S::V, x: S::V) -> S::V {
    numerator / (simd.splat(1.0) + exp(simd, simd.splat(0.0) - x))
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::V) -> S::V {
    let one = simd.splat(1.0);
    let far = one - simd.splat(2.0) / (exp(simd, x + x) + one);
    // Near zero that difference cancels, and the Taylor series takes over.
    let square = x * x;
    let series = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    square.if_above(simd.splat(0.09), far, x * polynomial(simd, square, series))
}

/// The standard normal distribution function, by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
pub(crate) fn normal_cdf<S: Simd>(simd: S, x: S::V) -> S::V {
    const SERIES: [f32; 6] = [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53, 0.0];
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let t = one / x.at_least(zero - x).mul_add(simd.splat(0.231_641_9), one);
    let density = exp(simd, x * x * simd.splat(-0.5)) * simd.splat(0.398_942_3);
    let tail = density * polynomial(simd, t, SERIES);
    x.if_above(zero, one - tail, tail)
}

/// Replaces each value by `function` of it. The last, partial vector goes through the same code,
/// so a result never depends on where a slice was cut.
#[inline(always)]
pub(crate) fn map<S: Simd>(simd: S, values: &mut [f32], function: impl Fn(S::V) -> S::V) {
    let (whole, rest) = values.as_chunks_mut::<LANES>();
    for chunk in whole {
        *chunk = function(simd.load(chunk)).to_array();
    }
    if !rest.is_empty() {
        let result = function(simd.load_partial(rest, 0.0)).to_array();
        rest.copy_from_slice(&result[..rest.len()]);
    }
}

/// Like [`map`], with a second operand from `others`.
#[inline(always)]
pub(crate) fn zip_map<S: Simd>(simd: S, values: &mut [f32], others: &[f32], function: impl Fn(S::V, S::V) -> S::V) {
    assert_eq!(values.len(), others.len());
    let (whole, rest) = values.as_chunks_mut::<LANES>();
    let (other_whole, other_rest) = others.as_chunks::<LANES>();
    for (chunk, other) in whole.iter_mut().zip(other_whole) {
        *chunk = function(simd.load(chunk), simd.load(other)).to_array();
    }
    if !rest.is_empty() {
        let result = function(simd.load_partial(rest, 0.0), simd.load_partial(other_rest, 0.0));
        rest.copy_from_slice(&result.to_array()[..rest.len()]);
    }
}

/// Folds `values` lane by lane, padding the last vector with `neutral`.
#[inline(always)]
pub(crate) fn fold<S: Simd>(
    simd: S,
    values: &[f32],
    neutral: f32,
    start: f32,
    step: impl Fn(S::V, S::V) -> S::V,
) -> S::V {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut total = simd.splat(start);
    for chunk in whole {
        total = step(total, simd.load(chunk));
    }
    if rest.is_empty() { total } else { step(total, simd.load_partial(rest, neutral)) }
}
