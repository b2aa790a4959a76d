//! Rotary position embedding.

use crate::simd::float::vectorized;

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// Values `2i` and `2i + 1`, as in LLaMA.
    Adjacent,
    /// Values `i` and `i + pairs`, as in GPT-NeoX.
    Halves,
}

/// Rotates every head of one token. `table` holds the cosine and sine of each pair; values beyond
/// the first `2 * table.len()` of a head stay as they are.
pub fn rope(x: &mut [f32], head_dim: usize, table: &[[f32; 2]], pairs: RopePairs) {
    assert!(head_dim > 0 && x.len().is_multiple_of(head_dim) && 2 * table.len() <= head_dim);
    // The compiler vectorises these plain loops for the instruction set that is entered.
    vectorized!(|_simd| for head in x.chunks_exact_mut(head_dim) {
        match pairs {
            RopePairs::Adjacent => rotate_adjacent(head.as_chunks_mut().0, table),
            RopePairs::Halves => {
                let (firsts, seconds) = head.split_at_mut(table.len());
                rotate_halves(firsts, seconds, table);
            }
        }
    });
}

#[inline(always)]
fn rotate_adjacent(pairs: &mut [[f32; 2]], table: &[[f32; 2]]) {
    for ([a, b], [cos, sin]) in pairs.iter_mut().zip(table) {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    }
}

#[inline(always)]
fn rotate_halves(firsts: &mut [f32], seconds: &mut [f32], table: &[[f32; 2]]) {
    for ((a, b), [cos, sin]) in firsts.iter_mut().zip(seconds).zip(table) {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::float::on_every_unit;
    use crate::simd::float::testing::{Noise, assert_close};

    #[test]
    fn adds_its_angle_to_each_pair_and_leaves_the_rest() {
        on_every_unit(|| {
            for (head_dim, count) in [(2, 1), (64, 32), (80, 13), (9, 0)] {
                for pairs in [RopePairs::Adjacent, RopePairs::Halves] {
                    let mut noise = Noise::new(head_dim as u64);
                    let angles = noise.values(count, 3.0);
                    let table: Vec<_> = angles.iter().map(|a| [a.cos(), a.sin()]).collect();
                    let mut ours = noise.values(3 * head_dim, 1.0);
                    let mut exact: Vec<f64> = ours.iter().map(|&x| f64::from(x)).collect();
                    for head in exact.chunks_mut(head_dim) {
                        for (i, &angle) in angles.iter().enumerate() {
                            let (a, b) = match pairs {
                                RopePairs::Adjacent => (2 * i, 2 * i + 1),
                                RopePairs::Halves => (i, i + count),
                            };
                            let radius = head[a].hypot(head[b]);
                            let phase = head[b].atan2(head[a]) + f64::from(angle);
                            (head[a], head[b]) = (radius * phase.cos(), radius * phase.sin());
                        }
                    }
                    rope(&mut ours, head_dim, &table, pairs);
                    assert_close(&ours, exact, 1e-6);
                }
            }
        });
    }
}
