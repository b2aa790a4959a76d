//! Random weights in any format, with no need for an encoder.

use fastrand::Rng;
use hearth_base::quant::{DType, dequantize_row};

/// `count` blocks of random bits, redrawn until their weights are of moderate size.
pub fn random_blocks(rng: &mut Rng, dtype: DType, count: usize) -> Vec<u8> {
    let (mut block, mut weights) = (vec![0; dtype.block_bytes()], vec![0.0; dtype.block_len()]);
    let mut pool = Vec::new();
    while pool.len() < count.min(251) {
        rng.fill(&mut block);
        dequantize_row(dtype, &block, &mut weights);
        if weights.iter().all(|weight| weight.abs() < 2.0) && weights.iter().any(|weight| weight.abs() > 0.05) {
            pool.push(block.clone());
        }
    }
    let mut blocks = Vec::with_capacity(count * block.len());
    (0..count).for_each(|_| blocks.extend_from_slice(&pool[rng.usize(..pool.len())]));
    blocks
}
