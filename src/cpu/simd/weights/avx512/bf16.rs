//! Prompts on BF16 weights with the instruction that multiplies them in pairs, at twice the rate of `f32`.
//!
//! The activations are rounded to BF16 too. A pair fills a lane as an `f32` does, so panels are laid out as for those.

use super::super::Entry;
use super::super::float::FloatTileArgs;
use std::arch::x86_64::*;
use std::mem::transmute;

/// The columns that [`narrow`] takes at a time.
pub const STEP: usize = 32;

/// With the tokens that each takes, most first. Their columns are pairs.
pub const TILES: [(usize, Entry<FloatTileArgs>); 4] = [(8, tile::<8>), (4, tile::<4>), (2, tile::<2>), (1, tile::<1>)];

/// Rounds `values` to BF16, two to each element of `pairs`.
#[target_feature(enable = "avx512f,avx512bf16")]
pub fn narrow(values: &[f32], pairs: &mut [f32]) {
    for (values, pairs) in values.as_chunks::<STEP>().0.iter().zip(pairs.as_chunks_mut::<{ STEP / 2 }>().0) {
        // SAFETY: the types are of one size, and any bits are valid for them.
        unsafe {
            let [low, high] = transmute::<[f32; STEP], [__m512; 2]>(*values);
            *pairs = transmute::<__m512bh, [f32; STEP / 2]>(_mm512_cvtne2ps_pbh(high, low));
        }
    }
}

/// # Safety
/// As for [`FloatTile`](super::super::float::FloatTile).
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn tile<const T: usize>(args: &FloatTileArgs) {
    let FloatTileArgs { panel, cols, input, input_stride, out, out_stride } = *args;
    // SAFETY: every access stays within the extents that `FloatTileArgs` describes.
    unsafe {
        let mut totals = [[_mm512_setzero_ps(); 2]; T];
        for (t, totals) in totals.iter_mut().enumerate() {
            *totals = out.add(t * out_stride).cast::<[__m512; 2]>().read_unaligned();
        }
        for col in 0..cols {
            let [first, second] = *panel.cast::<[__m512bh; 2]>().add(col);
            for (t, totals) in totals.iter_mut().enumerate() {
                let pair = transmute::<__m512, __m512bh>(_mm512_set1_ps(*input.add(t * input_stride + col)));
                *totals = [_mm512_dpbf16_ps(totals[0], first, pair), _mm512_dpbf16_ps(totals[1], second, pair)];
            }
        }
        for (t, totals) in totals.into_iter().enumerate() {
            out.add(t * out_stride).cast::<[__m512; 2]>().write_unaligned(totals);
        }
    }
}
