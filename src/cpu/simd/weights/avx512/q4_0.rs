//! One token times Q4_0 weights, four rows and four blocks at a time.
//!
//! With a row in each of sixteen lanes, more than half of the general kernel's instructions only gather. Here each
//! row's bytes arrive in whole vectors. The arithmetic and its order are those of [`Centred`](super::super::formats::Centred)
//! codes, so the results have the same bits.

use super::super::vector::prefetch;
use super::super::{InputGroup, Rows, Scratch, Sums};
use std::arch::x86_64::*;

const ROWS: usize = 4;
const BLOCKS: usize = 4;
/// 16-bit words in a block: the scale, then the codes.
const BLOCK_WORDS: usize = 9;
const STEP_BYTES: usize = 2 * BLOCK_WORDS * BLOCKS;
/// Where a second, short load starts that ends with the step.
const END: usize = STEP_BYTES - 16;

/// The input for a step, with a group in each quarter of each vector: its first and last 16 codes, its scale, its bias.
type Stripe = [[[u32; 4]; BLOCKS]; 4];

/// Picks each block's codes from the two loads.
const CODES: [u16; 32] = {
    let (mut picks, mut index) = ([0; 32], 0);
    while index < 32 {
        let word = index / 8 * BLOCK_WORDS + 1 + index % 8;
        picks[index] = if word < 32 { word } else { 32 + word - END / 2 } as u16;
        index += 1;
    }
    picks
};

/// Picks each block's scale from the first loads of two rows.
const SCALES: [u16; 32] = {
    let (mut picks, mut index) = ([0; 32], 0);
    while index < ROWS * BLOCKS {
        picks[index] = (index / ROWS * BLOCK_WORDS + index % 2 * 32) as u16;
        index += 1;
    }
    picks
};

fn stripes<'a>(input: &[InputGroup], scratch: &'a mut Scratch) -> &'a [Stripe] {
    let room = scratch.panel.take(input.len().div_ceil(BLOCKS) * size_of::<Stripe>() / size_of::<f32>());
    let stripes: &mut [Stripe] = bytemuck::cast_slice_mut(room);
    if let Some(last) = stripes.last_mut() {
        *last = Stripe::default();
    }
    for ([low, high, scale, bias], groups) in stripes.iter_mut().zip(input.chunks(BLOCKS)) {
        for (block, group) in groups.iter().enumerate() {
            [low[block], high[block]] = bytemuck::cast(group.quads);
            (scale[block], bias[block]) = ([group.scale.to_bits(); 4], [group.bias.to_bits(); 4]);
        }
    }
    stripes
}

/// Adds the products of four blocks to each row's total. A row's bytes are in `starts` and `ends`.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn step(starts: [__m512i; ROWS], ends: [__m128i; ROWS], stripe: &Stripe, mut totals: __m128) -> __m128 {
    // SAFETY: all of these are 64 bytes for which any bits are valid.
    let ([low, high, scale, bias], [codes, scales]) = unsafe {
        use std::mem::transmute;
        (transmute::<Stripe, [__m512i; 4]>(*stripe), transmute::<[[u16; 32]; 2], [__m512i; 2]>([CODES, SCALES]))
    };
    let (nibble, ones) = (_mm512_set1_epi8(15), _mm512_set1_epi16(1));
    let mut sums = [_mm512_setzero_si512(); ROWS];
    for (row, sum) in sums.iter_mut().enumerate() {
        let bytes = _mm512_permutex2var_epi16(starts[row], codes, _mm512_castsi128_si512(ends[row]));
        *sum = _mm512_dpbusd_epi32(*sum, _mm512_and_si512(bytes, nibble), low);
        *sum = _mm512_dpbusd_epi32(*sum, _mm512_and_si512(_mm512_srli_epi32::<4>(bytes), nibble), high);
    }
    // Half a block sums to at most 16 * 15 * 127, so packing to 16 bits loses nothing.
    let first = _mm512_madd_epi16(_mm512_packs_epi32(sums[0], sums[1]), ones);
    let second = _mm512_madd_epi16(_mm512_packs_epi32(sums[2], sums[3]), ones);
    let sums = _mm512_cvtepi32_ps(_mm512_madd_epi16(_mm512_packs_epi32(first, second), ones));

    let first = _mm512_castsi512_si256(_mm512_permutex2var_epi16(starts[0], scales, starts[1]));
    let second = _mm512_castsi512_si256(_mm512_permutex2var_epi16(starts[2], scales, starts[3]));
    let scales = _mm512_cvtph_ps(_mm256_blend_epi32::<0xaa>(first, second));
    let products = _mm512_mul_ps(scales, _mm512_fmadd_ps(sums, _mm512_castsi512_ps(scale), _mm512_castsi512_ps(bias)));
    totals = _mm_add_ps(totals, _mm512_castps512_ps128(products));
    totals = _mm_add_ps(totals, _mm512_extractf32x4_ps::<1>(products));
    totals = _mm_add_ps(totals, _mm512_extractf32x4_ps::<2>(products));
    _mm_add_ps(totals, _mm512_extractf32x4_ps::<3>(products))
}

/// # Safety
/// The CPU must have the instructions, the rows must be Q4_0, and `input` must have a group for each of their blocks.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub unsafe fn one_token(rows: &Rows<'_>, input: &[InputGroup], scratch: &mut Scratch, sums: &mut Sums) {
    let (whole, ragged) = stripes(input, scratch).split_at(input.len() / BLOCKS);
    let deal = rows.streamed(ROWS);
    let out = sums.start(1, rows, &deal);
    for round in 0..deal.rounds {
        let (lanes, ahead) = (rows.lanes(&deal, round, 0, ROWS), rows.ahead(&deal, round));
        let (mut starts, mut ends) = ([_mm512_setzero_si512(); ROWS], [_mm_setzero_si128(); ROWS]);
        let (mut totals, mut offset, mut fetched) = (_mm_setzero_ps(), 0, 0);
        for stripe in whole {
            for row in 0..ROWS {
                // SAFETY: the step lies within the row.
                unsafe {
                    starts[row] = _mm512_loadu_si512(lanes[row].add(offset).cast());
                    ends[row] = _mm_loadu_si128(lanes[row].add(offset + END).cast());
                }
            }
            offset += STEP_BYTES;
            while fetched < offset {
                ahead[..ROWS].iter().for_each(|row| prefetch(row.wrapping_add(fetched)));
                fetched += 64;
            }
            totals = step(starts, ends, stripe, totals);
        }
        if let [stripe] = ragged {
            let words = (1 << (input.len() % BLOCKS * BLOCK_WORDS)) - 1;
            for row in 0..ROWS {
                prefetch(ahead[row].wrapping_add(fetched));
                // SAFETY: only the words that the row has are read.
                starts[row] = unsafe { _mm512_maskz_loadu_epi16(words, lanes[row].add(offset).cast()) };
            }
            totals = step(starts, ends, stripe, totals);
        }
        for (row, total) in bytemuck::cast::<_, [f32; ROWS]>(totals).into_iter().enumerate() {
            out[deal.position(round, row)] = total;
        }
    }
}
