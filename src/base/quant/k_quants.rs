//! Blocks of 256 evenly spaced codes: the K-quants, whose groups have small integer scales, and the ternary types.

use super::dequantize::{half_at, planes};

/// Bit `i` of 32 bytes that hold weights 0..32 in their lowest bits, 32..64 in the next, and so on.
#[inline]
fn top_bit(bits: &[u8], i: usize) -> u8 {
    bits[i % 32] >> (i / 32) & 1
}

/// Decodes 64 bytes of 2-bit codes, which come as two halves of four planes.
#[inline]
fn two_bit_codes(bytes: &[u8], out: &mut [f32; 256], value: impl Fn(usize, u8) -> f32) {
    for (half, out) in out.chunks_exact_mut(128).enumerate() {
        planes::<2>(&bytes[32 * half..][..32], out, |i, code| value(128 * half + i, code));
    }
}

/// 16 bytes that each hold a group's scale and minimum, codes, the unit of the scales, the unit of the minimums.
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (scale_unit, min_unit) = (half_at(block, 80), half_at(block, 82));
    two_bit_codes(&block[16..80], out, |i, code| {
        let group = block[i / 16];
        scale_unit * f32::from(group & 15) * f32::from(code) - min_unit * f32::from(group >> 4)
    });
}

/// Third bits, 2-bit codes, the low nibbles and then the high bit pairs of 16 scales, their unit.
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = half_at(block, 108);
    let mut scales = [0.0; 16];
    planes::<4>(&block[96..104], &mut scales, |group, low| {
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        unit * (f32::from(low + 16 * high) - 32.0)
    });
    two_bit_codes(&block[32..96], out, |i, low| scales[i / 16] * (f32::from(low + 4 * top_bit(block, i)) - 4.0));
}

/// The scale and minimum of each group of 32, from the 16 bytes that open a Q4_K or Q5_K block: two units, then
/// four scales, four minimums and the nibbles of the other four pairs, whose top bits ride on the first eight bytes.
fn scales_and_mins(block: &[u8]) -> [(f32, f32); 8] {
    let (scale_unit, min_unit) = (half_at(block, 0), half_at(block, 2));
    std::array::from_fn(|group| {
        let [scale, min, nibbles] = [4, 8, 12].map(|at| block[at + group % 4]);
        let (scale, min) = match group {
            0..4 => (scale & 63, min & 63),
            _ => ((nibbles & 15) + 16 * (scale >> 6), (nibbles >> 4) + 16 * (min >> 6)),
        };
        (scale_unit * f32::from(scale), min_unit * f32::from(min))
    })
}

/// Decodes a Q4_K or Q5_K block, whose last 128 bytes are nibbles in four runs of two planes.
#[inline]
fn nibble_groups(block: &[u8], out: &mut [f32; 256], fifth_bit: impl Fn(usize) -> u8) {
    let groups = scales_and_mins(block);
    for (run, out) in out.chunks_exact_mut(64).enumerate() {
        planes::<4>(&block[block.len() - 128 + 32 * run..][..32], out, |i, low| {
            let (scale, min) = groups[2 * run + i / 32];
            scale * f32::from(low + 16 * fifth_bit(64 * run + i)) - min
        });
    }
}

pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    nibble_groups(block, out, |_| 0);
}

pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    nibble_groups(block, out, |i| top_bit(&block[16..48], i));
}

/// Nibbles, high bit pairs, 16 signed scales, their unit. Both kinds of planes restart halfway.
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let unit = half_at(block, 208);
    for (half, out) in out.chunks_exact_mut(128).enumerate() {
        planes::<4>(&block[64 * half..][..64], out, |i, low| {
            let high = block[128 + 32 * half + i % 32] >> (i / 32 * 2) & 3;
            unit * f32::from(block[192 + 8 * half + i / 16] as i8) * (f32::from(low + 16 * high) - 32.0)
        });
    }
}

/// Three runs of bytes, each byte a fixed-point fraction whose base-3 digits are the planes; then the scale.
pub fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let scale = half_at(block, 52);
    for (bytes, weights) in [(0..32, 0..160), (32..48, 160..240), (48..52, 240..256)] {
        let mut shift = 1u8;
        for plane in out[weights].chunks_exact_mut(bytes.len()) {
            for (weight, byte) in plane.iter_mut().zip(&block[bytes.clone()]) {
                let digit = u16::from(byte.wrapping_mul(shift)) * 3 / 256;
                *weight = scale * (f32::from(digit) - 1.0);
            }
            shift *= 3;
        }
    }
}

/// 2-bit codes, scale.
pub fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = half_at(block, 64);
    two_bit_codes(&block[..64], out, |_, code| scale * (f32::from(code) - 1.0));
}
