//! Activations as the kernels take them: as floats, and as bytes for weights that are quantized.

use super::vector::{Kernel, Simd};
use std::ops::Range;

/// Weights or activations that share a scale.
pub const GROUP: usize = 32;

/// 32 activations as `scale * codes`. One layout serves every weight format.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct InputGroup {
    /// Four codes in -127..=127 to a word.
    pub(super) quads: [u32; 8],
    pub(super) scale: f32,
    /// The sum of the values, through which a weight format's offset costs one multiplication a group.
    pub(super) sum: f32,
    pub(super) half_sums: [f32; 2],
}

/// The rows that a matrix multiplies. `groups` is empty if no matrix needs it.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub floats: &'a [f32],
    pub groups: &'a [InputGroup],
    pub cols: usize,
    pub tokens: usize,
}

impl Input<'_> {
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let values = tokens.start * self.cols..tokens.end * self.cols;
        let groups = self.groups.get(values.start / GROUP..values.end / GROUP).unwrap_or_default();
        Self { floats: &self.floats[values], groups, cols: self.cols, tokens: tokens.len() }
    }
}

pub struct QuantizeArgs {
    pub values: *const [f32; GROUP],
    pub groups: *mut InputGroup,
    pub count: usize,
}

/// Plain arithmetic that the compiler vectorises, so every instruction set rounds alike.
pub struct Quantize;

impl Kernel for Quantize {
    type Args = QuantizeArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(_: S, args: &QuantizeArgs) {
        for index in 0..args.count {
            // SAFETY: both arrays have `count` elements.
            unsafe { *args.groups.add(index) = quantize(&*args.values.add(index)) };
        }
    }
}

#[inline(always)]
fn quantize(values: &[f32; GROUP]) -> InputGroup {
    /// Adding this leaves a small number's nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;

    // Magnitudes order as their bits do, with NaN on top, from where it reaches the scale and so the result.
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let scale = f32::from_bits(largest) / 127.0;
    let inverse = if scale >= f32::MIN_POSITIVE { 127.0 / f32::from_bits(largest) } else { 0.0 };

    let mut wide = [0i32; GROUP];
    for (code, value) in wide.iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    }
    // Seeing all three loops at once, the compiler vectorises none of them well.
    std::hint::black_box(&mut wide);
    let mut codes = [0i8; GROUP];
    for (code, wide) in codes.iter_mut().zip(wide) {
        *code = wide as i8;
    }
    let mut sums = [0i32; 2];
    for (sum, half) in sums.iter_mut().zip(wide.as_chunks::<16>().0) {
        for code in std::hint::black_box(half) {
            *sum = sum.wrapping_add(*code);
        }
        std::hint::black_box(sum);
    }
    InputGroup {
        quads: bytemuck::cast(codes),
        scale,
        sum: scale * sums[0].wrapping_add(sums[1]) as f32,
        half_sums: [scale * sums[0] as f32, scale * sums[1] as f32],
    }
}
