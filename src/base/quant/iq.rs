//! The IQ formats: blocks of 256 in which each run of eight weights is one or two points of a codebook.

use super::codebooks;
use super::dequantize::{IQ4_VALUES, half_at, planes, u16_at, u32_at};
use half::f16;

const IQ2_LEVELS: [f32; 4] = [8.0, 25.0, 43.0, 0.0];
const IQ3_XXS_LEVELS: [f32; 8] = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0];
const IQ3_S_LEVELS: [f32; 8] = [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0];

/// Fills a block with the eight weights that `run` gives for each of its 32 runs.
#[inline]
fn runs(out: &mut [f32; 256], run: impl Fn(usize) -> [f32; 8]) {
    for (index, weights) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *weights = run(index);
    }
}

/// Eight scaled levels, numbered by the fields of `point`; a set bit in `signs` negates one.
#[inline]
fn signed_levels<const N: usize>(levels: &[f32; N], point: u32, signs: u8, scale: f32) -> [f32; 8] {
    std::array::from_fn(|i| {
        let magnitude = scale * levels[(point >> (i as u32 * N.ilog2())) as usize % N];
        f32::from_bits(magnitude.to_bits() ^ u32::from(signs >> i & 1) << 31)
    })
}

/// Seven stored signs and an eighth that makes the number of negative weights even.
#[inline]
fn even_signs(stored: u32) -> u8 {
    let seven = (stored & 127) as u8;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// The `index`th field of `bits` bits in `bytes`, lowest first.
#[inline]
fn field(bytes: &[u8], bits: usize, index: usize) -> usize {
    usize::from(bytes[index * bits / 8]) >> (index * bits % 8) & ((1 << bits) - 1)
}

/// Group scales count in odd numbers.
#[inline]
fn odd(step: usize) -> f32 {
    (2 * step + 1) as f32
}

/// Unit; then for each group of 32, four points and a word of 4 x 7 signs and a 4-bit scale.
pub fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let unit = half_at(block, 0) / 8.0;
    runs(out, |run| {
        let group = &block[2 + run / 4 * 8..];
        let (point, word) = (codebooks::IQ2_XXS[usize::from(group[run % 4])], u32_at(group, 4));
        signed_levels(&IQ2_LEVELS, point.into(), even_signs(word >> (run % 4 * 7)), unit * odd(word as usize >> 28))
    });
}

/// Unit, a 9-bit point and 7 signs for each run, a 4-bit scale for every two runs.
pub fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    let unit = half_at(block, 0) / 8.0;
    runs(out, |run| {
        let word = u32::from(u16_at(block, 2 + 2 * run));
        let scale = unit * odd(field(&block[66..], 4, run / 2));
        signed_levels(&IQ2_LEVELS, codebooks::IQ2_XS[word as usize % 512].into(), even_signs(word >> 9), scale)
    });
}

/// Unit, the points' low bytes, signs, the points' high bit pairs, a 4-bit scale for every two runs.
pub fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    let unit = half_at(block, 0) / 8.0;
    runs(out, |run| {
        let point = codebooks::IQ2_S[usize::from(block[2 + run]) + 256 * field(&block[66..], 2, run)];
        signed_levels(&IQ2_LEVELS, point.into(), block[34 + run], unit * odd(field(&block[74..], 4, run / 2)))
    });
}

/// Unit, two points a run, and for each group of 32 a word of 4 x 7 signs and a 4-bit scale.
pub fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    let unit = half_at(block, 0) / 4.0;
    let point = |index: usize| u32::from(codebooks::IQ3_XXS[usize::from(block[2 + index])]);
    runs(out, |run| {
        let (points, word) = (point(2 * run) | point(2 * run + 1) << 12, u32_at(block, 66 + run / 4 * 4));
        signed_levels(&IQ3_XXS_LEVELS, points, even_signs(word >> (run % 4 * 7)), unit * odd(word as usize >> 28))
    });
}

/// Unit, the low bytes of two points a run, their ninth bits, signs, a 4-bit scale for every four runs.
pub fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    let point = |i: usize| u32::from(codebooks::IQ3_S[usize::from(block[2 + i]) + 256 * field(&block[66..], 1, i)]);
    runs(out, |run| {
        let points = point(2 * run) | point(2 * run + 1) << 12;
        signed_levels(&IQ3_S_LEVELS, points, block[74 + run], unit * odd(field(&block[106..], 4, run / 4)))
    });
}

/// A point of -1, 0 and 1, moved an eighth up or down.
#[inline]
fn shifted_ternary(index: usize, down: bool, scale: f32) -> [f32; 8] {
    let shift = if down { -0.125 } else { 0.125 };
    signed_levels(&[shift - 1.0, shift, shift + 1.0, 0.0], codebooks::IQ1[index].into(), 0, scale)
}

/// Unit, the points' low bytes, and for each group of 32 a word of 4 x 3 high bits, a 3-bit scale and the shift.
pub fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    runs(out, |run| {
        let word = usize::from(u16_at(block, 34 + run / 4 * 2));
        let index = usize::from(block[2 + run]) + 256 * (word >> (run % 4 * 3) & 7);
        shifted_ternary(index, word >> 15 == 1, unit * odd(word >> 12 & 7))
    });
}

/// The points' low bytes, a nibble a run of 3 high bits and the shift, and four words of 4 x 3-bit scales that
/// each carry a nibble of the unit on top.
pub fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let words = [48, 50, 52, 54].map(|at| u16_at(block, at));
    let unit = f16::from_bits(words.iter().rev().fold(0, |bits, word| bits << 4 | word >> 12)).to_f32();
    runs(out, |run| {
        let nibble = field(&block[32..], 4, run);
        let step = usize::from(words[run / 8]) >> (run / 2 % 4 * 3) & 7;
        shifted_ternary(usize::from(block[run]) + 256 * (nibble & 7), nibble >= 8, unit * odd(step))
    });
}

/// Unit, the high bit pairs and then the low nibbles of eight scales, eight groups of 32 nibbles.
pub fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let unit = half_at(block, 0);
    for (group, out) in out.chunks_exact_mut(32).enumerate() {
        let scale = unit * ((field(&block[4..], 4, group) + 16 * field(&block[2..], 2, group)) as f32 - 32.0);
        planes::<4>(&block[8 + 16 * group..][..16], out, |_, code| scale * f32::from(IQ4_VALUES[usize::from(code)]));
    }
}
