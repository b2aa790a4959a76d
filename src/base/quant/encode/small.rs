//! The formats with one grid per block of 32 weights: Q8_0, Q4_0, Q5_0, Q4_1 and Q5_1.

use super::fit::{Codes, GENTLE, Grid, Group, peak, reciprocal};
use super::store_half;

/// Eight bits leave nothing for a search to gain, so the peak simply becomes code 127.
pub fn q8_0(block: &[f32], _importance: Option<&[f32]>, out: &mut [u8]) {
    let (head, body) = out.split_at_mut(2);
    let step = reciprocal(store_half(peak(block).abs() / 127.0, head));
    let codes = Codes { low: -127.0, high: 127.0 };
    for (byte, value) in body.iter_mut().zip(block) {
        *byte = codes.nearest(value * step) as i8 as u8;
    }
}

/// Q4_0 and Q5_0: a scale, then signed codes stored with a bias.
pub fn centred<const BITS: u32>(block: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let codes = Codes::signed(BITS);
    let group = Group::<32>::new(block, importance, 0, GENTLE);
    let (head, body) = out.split_at_mut(2);
    let grid = Grid::centred(store_half(group.fit_centred(codes).scale, head));
    pack::<BITS>(group.round(grid, codes).map(|code| (code - codes.low) as u8), body);
}

/// Q4_1 and Q5_1: a scale, an offset, then unsigned codes.
pub fn offset<const BITS: u32>(block: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let codes = Codes::unsigned(BITS);
    let group = Group::<32>::new(block, importance, 0, GENTLE);
    let fitted = group.fit_offset(codes, f32::INFINITY);
    let grid =
        Grid { scale: store_half(fitted.scale, &mut out[..2]), offset: store_half(fitted.offset, &mut out[2..4]) };
    pack::<BITS>(group.round(grid, codes).map(|code| code as u8), &mut out[4..]);
}

/// Fifth bits, if any, form one word. Byte `i` after it holds the nibbles of codes `i` and `i + 16`.
fn pack<const BITS: u32>(codes: [u8; 32], out: &mut [u8]) {
    let (fifths, nibbles) = out.split_at_mut(out.len() - 16);
    if BITS == 5 {
        let word = codes.iter().rev().fold(0u32, |word, code| word << 1 | u32::from(code >> 4));
        fifths.copy_from_slice(&word.to_le_bytes());
    }
    for (i, byte) in nibbles.iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}
