//! The K formats: blocks of 256 weights whose groups' scales are themselves quantized.
//!
//! Each group is fitted freely first. Its scale and offset must then become small multiples of the
//! block's units, so the multiples around the fitted ones are tried and the best is kept.

use std::array::from_fn;

use super::fit::{Codes, GENTLE, Grid, Group, STEEP, peak, reciprocal};
use super::store_half;

const NEIGHBOURS: [f32; 3] = [0.0, -1.0, 1.0];

/// Q4_K and Q5_K: eight groups of 32, each with a 6-bit scale and a 6-bit downward offset.
pub fn offset<const BITS: u32>(block: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let (codes, multiples) = (Codes::unsigned(BITS), Codes::unsigned(6));
    let groups: [Group<32>; 8] = from_fn(|index| Group::new(block, importance, index, GENTLE));
    let fitted: [Grid; 8] = from_fn(|index| groups[index].fit_offset(codes, 0.0));

    out.fill(0);
    let (head, body) = out.split_at_mut(16);
    let (fifths, nibbles) = body.split_at_mut(body.len() - 128);
    let scale_unit = store_half(peak(&fitted.map(|grid| grid.scale)) / 63.0, &mut head[..2]);
    let drop_unit = store_half(-peak(&fitted.map(|grid| grid.offset)) / 63.0, &mut head[2..4]);

    for (index, (group, fitted)) in groups.iter().zip(fitted).enumerate() {
        let pairs: [(f32, f32); 9] = from_fn(|trial| {
            let scale = fitted.scale * reciprocal(scale_unit) + NEIGHBOURS[trial / 3];
            let drop = -fitted.offset * reciprocal(drop_unit) + NEIGHBOURS[trial % 3];
            (multiples.nearest(scale), multiples.nearest(drop))
        });
        let grids = pairs.iter().map(|(scale, drop)| Grid { scale: scale * scale_unit, offset: -drop * drop_unit });
        let (winner, grid) = group.best(grids, codes);
        pack_multiples(index, pairs[winner].0 as u8, pairs[winner].1 as u8, &mut head[4..]);

        for (i, code) in group.round(grid, codes).into_iter().enumerate() {
            let code = code as u8;
            nibbles[index / 2 * 32 + i] |= (code & 15) << (index % 2 * 4);
            if BITS == 5 {
                fifths[i] |= (code >> 4) << index;
            }
        }
    }
}

/// The first four groups take the low six bits of a byte each; the others fill what is left.
fn pack_multiples(index: usize, scale: u8, drop: u8, packed: &mut [u8]) {
    if index < 4 {
        packed[index] |= scale;
        packed[index + 4] |= drop;
    } else {
        packed[index + 4] = scale & 15 | drop << 4;
        packed[index - 4] |= (scale >> 4) << 6;
        packed[index] |= (drop >> 4) << 6;
    }
}

/// Q6_K: sixteen groups of 16, each with a signed 8-bit scale.
pub fn q6_k(block: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let (codes, multiples) = (Codes::signed(6), Codes::signed(8));
    let groups: [Group<16>; 16] = from_fn(|index| Group::new(block, importance, index, STEEP));
    let fitted: [f32; 16] = from_fn(|index| groups[index].fit_centred(codes).scale);

    out.fill(0);
    let (nibbles, rest) = out.split_at_mut(128);
    let (tops, rest) = rest.split_at_mut(64);
    let (scales, tail) = rest.split_at_mut(16);
    let unit = store_half(peak(&fitted) / multiples.low, tail);

    for (index, group) in groups.iter().enumerate() {
        let trials = NEIGHBOURS.map(|step| multiples.nearest(fitted[index] * reciprocal(unit) + step));
        let (winner, grid) = group.best(trials.iter().map(|scale| Grid::centred(scale * unit)), codes);
        scales[index] = trials[winner] as i8 as u8;

        for (i, code) in group.round(grid, codes).into_iter().enumerate() {
            let code = (code - codes.low) as u8;
            let (half, position) = (index / 8, index % 8 * 16 + i);
            nibbles[half * 64 + position % 64] |= (code & 15) << (position / 64 * 4);
            tops[half * 32 + position % 32] |= (code >> 4) << (position / 32 * 2);
        }
    }
}
