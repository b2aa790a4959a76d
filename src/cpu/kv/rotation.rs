//! The Walsh-Hadamard rotation of quantized caches.
//!
//! A few channels of a head are often far larger than the rest, and would take a block's whole
//! range. The rotation spreads them over all channels, and keeps dot products as they are.

use crate::simd::float::{LANES, Simd, Vector, vectorized};

/// Applies the orthonormal transform, which is its own inverse, to each run of `size` values.
/// `size` is 1, for no rotation, or a power of two from 16.
pub(crate) fn rotate(values: &mut [f32], size: usize) {
    if size == 1 {
        return;
    }
    let gain = 1.0 / (size as f32).sqrt();
    vectorized!(|simd| for run in values.chunks_exact_mut(size) {
        let vectors = run.as_chunks_mut::<LANES>().0;
        for vector in vectors.iter_mut() {
            let mixed = butterflies::<8>(butterflies::<4>(butterflies::<2>(butterflies::<1>(*vector))));
            *vector = (simd.load(&mixed) * simd.splat(gain)).to_array();
        }
        let mut distance = 1;
        while distance < vectors.len() {
            for both in vectors.chunks_exact_mut(2 * distance) {
                let (low, high) = both.split_at_mut(distance);
                for (low, high) in low.iter_mut().zip(high) {
                    let (a, b) = (simd.load(low), simd.load(high));
                    (*low, *high) = ((a + b).to_array(), (a - b).to_array());
                }
            }
            distance *= 2;
        }
    });
}

/// Replaces the lanes that lie `DISTANCE` apart by their sum and their difference.
#[inline(always)]
fn butterflies<const DISTANCE: usize>(lanes: [f32; LANES]) -> [f32; LANES] {
    let mut mixed = lanes;
    for (i, lane) in mixed.iter_mut().enumerate() {
        let sign = if i & DISTANCE == 0 { 1.0 } else { -1.0 };
        *lane = lanes[i ^ DISTANCE] + sign * lanes[i];
    }
    mixed
}
