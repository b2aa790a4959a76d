//! One head's row in its GGUF encoding.

use half::{bf16, f16};
use hearth_base::quant::DType;

use crate::simd::float::math::fold;
use crate::simd::float::{LANES, Simd, Vector, vectorized};

/// Values that share a scale in the quantized encodings.
pub(super) const GROUP: usize = 32;
/// A quantized group starts with its scale, in half precision.
pub(super) const SCALE_BYTES: usize = 2;

/// The types that a cache can be stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codec {
    F32,
    F16,
    Bf16,
    Q8,
    Q4,
}

impl Codec {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::Bf16),
            DType::Q8_0 => Some(Self::Q8),
            DType::Q4_0 => Some(Self::Q4),
            _ => None,
        }
    }

    pub(super) fn is_quantized(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }

    /// The bytes that `count` values take, without their scales.
    pub(super) fn payload_bytes(self, count: usize) -> usize {
        match self {
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
            Self::Q8 => count,
            Self::Q4 => count / 2,
        }
    }

    pub(super) fn row_bytes(self, count: usize) -> usize {
        let scales = if self.is_quantized() { count / GROUP } else { 0 };
        self.payload_bytes(count) + scales * SCALE_BYTES
    }

    pub(super) fn encode(self, values: &[f32], row: &mut [u8]) {
        match self {
            Self::F32 => encode_each(values, row, f32::to_le_bytes),
            Self::Bf16 => encode_each(values, row, |x| bf16::from_f32(x).to_le_bytes()),
            Self::F16 => {
                let (whole, rest) = values.as_chunks::<LANES>();
                let (whole_bytes, rest_bytes) = row.as_chunks_mut();
                vectorized!(|simd| for (bytes, values) in whole_bytes.iter_mut().zip(whole) {
                    *bytes = simd.load(values).to_f16();
                });
                encode_each(rest, rest_bytes, |x| f16::from_f32(x).to_le_bytes());
            }
            Self::Q8 | Self::Q4 => {
                let blocks = row.chunks_exact_mut(self.row_bytes(GROUP));
                vectorized!(|simd| for (block, group) in blocks.zip(values.as_chunks().0) {
                    self.quantize(simd, group, block);
                });
            }
        }
    }

    /// Rounds a group to integer levels, then fits the scale to those levels by least squares.
    #[inline(always)]
    fn quantize<S: Simd>(self, simd: S, group: &[f32; GROUP], block: &mut [u8]) {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0;
        let zero = simd.splat(0.0);
        let above = fold(
            simd,
            group,
            0.0,
            0.0,
            #[inline(always)]
            |top, x| top.at_least(x),
        )
        .largest();
        let below = fold(
            simd,
            group,
            0.0,
            0.0,
            #[inline(always)]
            |top, x| top.at_least(zero - x),
        )
        .largest();
        // Four bits reach further down than up, so there the extreme value always maps to -8.
        let (gain, top) = match self {
            Self::Q4 if above > below => (-8.0 / above, 7.0),
            Self::Q4 => (8.0 / below, 7.0),
            _ => (127.0 / above.max(below), 127.0),
        };
        let gain = simd.splat(if gain.is_finite() { gain } else { 0.0 });
        let mut levels = [[0.0; LANES]; 2];
        let (mut overlap, mut energy) = (zero, zero);
        for (levels, values) in levels.iter_mut().zip(group.as_chunks().0) {
            let values = simd.load(values);
            let shifted = (values * gain).at_most(simd.splat(top)) + simd.splat(ROUNDER);
            let rounded = shifted - simd.splat(ROUNDER);
            overlap = rounded.mul_add(values, overlap);
            energy = rounded.mul_add(rounded, energy);
            *levels = shifted.to_array();
        }
        let energy = energy.sum();
        let scale = if energy == 0.0 { 0.0 } else { overlap.sum() / energy };
        let (scale_bytes, quants) = block.split_at_mut(SCALE_BYTES);
        scale_bytes.copy_from_slice(&simd.splat(scale).to_f16()[..SCALE_BYTES]);
        if self == Self::Q4 {
            let nibble = |level: f32| (level.to_bits() as u8).wrapping_add(8) & 15;
            for (byte, (&low, &high)) in quants.iter_mut().zip(levels[0].iter().zip(&levels[1])) {
                *byte = nibble(low) | nibble(high) << 4;
            }
        } else {
            for (byte, level) in quants.iter_mut().zip(levels.as_flattened()) {
                *byte = level.to_bits() as u8;
            }
        }
    }
}

fn encode_each<const N: usize>(values: &[f32], row: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    for (bytes, &value) in row.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = encode(value);
    }
}
