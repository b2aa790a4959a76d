//! One token with Q4_0 or Q8_0 weights, four rows and four blocks at a time.
//!
//! With a row in each of sixteen lanes, more than half of a general kernel's instructions only gather. Here each row's
//! bytes arrive in whole vectors, with a block in each quarter. `BYTES` is a block's length, and so names the format.

use super::super::vector::{Lanes, prefetch};
use super::super::{GROUP, InputGroup, Rows, Scratch, Sums};
use super::Avx512;
use std::arch::x86_64::*;
use std::mem::transmute;

pub const Q4_0: usize = 18;
pub const Q8_0: usize = 34;
const ROWS: usize = 4;
const BLOCKS: usize = 4;

/// The input for a step, with a group in each quarter of each vector: its first and last 16 codes, its scale, its bias.
type Stripe = [[[u32; 4]; BLOCKS]; 4];

/// Picks 16 bytes of each block, from `first` on, out of two loads that are `apart` bytes apart.
const fn code_picks(block_bytes: usize, first: usize, apart: usize) -> __m512i {
    let (mut picks, mut index) = ([0; 32], 0);
    while index < 32 {
        let word = (index / 8 * block_bytes + first) / 2 + index % 8;
        picks[index] = if word < 32 { word } else { 32 + word - apart / 2 } as u16;
        index += 1;
    }
    // SAFETY: both types are 64 bytes for which any bits are valid.
    unsafe { transmute::<[u16; 32], __m512i>(picks) }
}

/// Picks each block's scale once for each row, with those for the odd rows `odd` words further on.
const fn scale_picks(block_bytes: usize, odd: usize) -> __m512i {
    let (mut picks, mut index) = ([0; 32], 0);
    while index < ROWS * BLOCKS {
        picks[index] = (index / ROWS * block_bytes / 2 + index % 2 * odd) as u16;
        index += 1;
    }
    // SAFETY: both types are 64 bytes for which any bits are valid.
    unsafe { transmute::<[u16; 32], __m512i>(picks) }
}

/// Four blocks of each row, or with `RAGGED` the `len` bytes that the rows have left, followed by zeros.
#[derive(Clone, Copy)]
struct Step<'a, const RAGGED: bool> {
    rows: &'a Lanes,
    offset: usize,
    len: usize,
}

// Only the kernels below make steps, on a CPU with AVX-512 and within their rows.
impl<const RAGGED: bool> Step<'_, RAGGED> {
    #[inline(always)]
    fn load(self, row: usize, at: usize) -> __m512i {
        let from = self.rows[row].wrapping_add(self.offset + at);
        // SAFETY: a whole step's loads end within it, and a ragged one's are masked.
        unsafe {
            match RAGGED {
                true => {
                    let words = (self.len.saturating_sub(at) / 2).min(32);
                    _mm512_maskz_loadu_epi16(((1u64 << words) - 1) as u32, from.cast())
                }
                false => _mm512_loadu_si512(from.cast()),
            }
        }
    }

    /// Each row's codes of Q4_0, and the scales: a block's in each quarter, a row's in each lane of that.
    #[inline(always)]
    fn nibbles(self) -> ([__m512i; ROWS], __m512) {
        const END: usize = BLOCKS * Q4_0 - 16;
        let starts = [self.load(0, 0), self.load(1, 0), self.load(2, 0), self.load(3, 0)];
        let mut codes = starts;
        // SAFETY: the short load ends with the step. Three blocks do not reach it.
        unsafe {
            for (row, codes) in self.rows.iter().zip(&mut codes) {
                let end = if RAGGED { _mm_setzero_si128() } else { _mm_loadu_si128(row.add(self.offset + END).cast()) };
                *codes =
                    _mm512_permutex2var_epi16(*codes, const { code_picks(Q4_0, 2, END) }, _mm512_castsi128_si512(end));
            }
            let picks = const { scale_picks(Q4_0, 32) };
            let first = _mm512_castsi512_si256(_mm512_permutex2var_epi16(starts[0], picks, starts[1]));
            let second = _mm512_castsi512_si256(_mm512_permutex2var_epi16(starts[2], picks, starts[3]));
            (codes, _mm512_cvtph_ps(_mm256_blend_epi32::<0xaa>(first, second)))
        }
    }

    /// The sums of Q4_0 codes times inputs, in the order of their scales, and those.
    #[inline(always)]
    fn nibble_sums(self, low: __m512i, high: __m512i) -> (__m512i, __m512) {
        let (mut sums, scales) = self.nibbles();
        // SAFETY: the CPU has the instructions.
        unsafe {
            let (nibble, ones) = (_mm512_set1_epi8(15), _mm512_set1_epi16(1));
            for sum in &mut sums {
                let first = _mm512_dpbusd_epi32(_mm512_setzero_si512(), _mm512_and_si512(*sum, nibble), low);
                *sum = _mm512_dpbusd_epi32(first, _mm512_and_si512(_mm512_srli_epi32::<4>(*sum), nibble), high);
            }
            // Half a block sums to at most 16 * 15 * 127, so packing to 16 bits loses nothing.
            let first = _mm512_madd_epi16(_mm512_packs_epi32(sums[0], sums[1]), ones);
            let second = _mm512_madd_epi16(_mm512_packs_epi32(sums[2], sums[3]), ones);
            (_mm512_madd_epi16(_mm512_packs_epi32(first, second), ones), scales)
        }
    }

    /// The same for Q8_0 codes plus 128.
    #[inline(always)]
    fn byte_sums(self, low: __m512i, high: __m512i) -> (__m512i, __m512) {
        // SAFETY: the CPU has the instructions.
        unsafe {
            let (mut sums, mut scales) = ([_mm512_setzero_si512(); ROWS], _mm256_setzero_si256());
            let sign = _mm512_set1_epi8(i8::MIN);
            for (row, sum) in sums.iter_mut().enumerate() {
                let (a, b) = (self.load(row, 0), self.load(row, 64));
                let first = _mm512_permutex2var_epi16(a, const { code_picks(Q8_0, 2, 64) }, b);
                // This starts 8 bytes on, so that it ends with the step.
                let picks = const { code_picks(Q8_0, 10, 64) };
                let second = _mm512_permutex2var_epi16(self.load(row, 8), picks, self.load(row, 72));
                *sum = _mm512_dpbusd_epi32(*sum, _mm512_xor_si512(first, sign), low);
                *sum = _mm512_dpbusd_epi32(*sum, _mm512_xor_si512(second, sign), high);
                let own = _mm512_castsi512_si256(_mm512_permutex2var_epi16(a, const { scale_picks(Q8_0, 0) }, b));
                scales = _mm256_mask_blend_epi16(0x1111 << row, scales, own);
            }
            let [a, b, c, d] = sums;
            let first = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let second = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            let sums = _mm512_add_epi32(_mm512_unpacklo_epi64(first, second), _mm512_unpackhi_epi64(first, second));
            (sums, _mm512_cvtph_ps(scales))
        }
    }

    /// Adds the products with a stripe to each row's total, in the general kernels' order and so with their bits.
    #[inline(always)]
    fn multiply<const BYTES: usize>(self, stripe: &Stripe, mut totals: __m128) -> __m128 {
        // SAFETY: the CPU has the instructions, and any bits are valid for a vector.
        unsafe {
            let [low, high, scale, bias] = transmute::<Stripe, [__m512i; 4]>(*stripe);
            let (sums, scales) = if BYTES == Q4_0 { self.nibble_sums(low, high) } else { self.byte_sums(low, high) };
            let sums = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), _mm512_castsi512_ps(scale), _mm512_castsi512_ps(bias));
            let products = _mm512_mul_ps(scales, sums);
            totals = _mm_add_ps(totals, _mm512_castps512_ps128(products));
            totals = _mm_add_ps(totals, _mm512_extractf32x4_ps::<1>(products));
            totals = _mm_add_ps(totals, _mm512_extractf32x4_ps::<2>(products));
            _mm_add_ps(totals, _mm512_extractf32x4_ps::<3>(products))
        }
    }

    /// Adds multiples of Q4_0 rows to `sums`.
    #[inline(always)]
    fn add(self, factors: __m512, sums: &mut StepSums) {
        let (codes, scales) = self.nibbles();
        // SAFETY: the CPU has the instructions.
        unsafe {
            let all = _mm512_mul_ps(scales, factors);
            let scales = [
                _mm512_permute_ps::<0x00>(all),
                _mm512_permute_ps::<0x55>(all),
                _mm512_permute_ps::<0xaa>(all),
                _mm512_permute_ps::<0xff>(all),
            ];
            for (codes, scale) in codes.into_iter().zip(scales) {
                sums.scales = _mm512_add_ps(sums.scales, scale);
                let moved = [
                    _mm512_slli_epi32::<15>(codes),
                    _mm512_slli_epi32::<7>(codes),
                    _mm512_srli_epi32::<1>(codes),
                    _mm512_srli_epi32::<9>(codes),
                ];
                for (half, (base, place)) in BASES.into_iter().enumerate() {
                    let (base, mask) = (_mm512_set1_epi32(base.to_bits() as i32), _mm512_set1_epi32(15 << place));
                    for (sum, moved) in sums.columns[half].iter_mut().zip(moved) {
                        let code = _mm512_castsi512_ps(_mm512_ternarylogic_epi32::<0xea>(moved, mask, base));
                        *sum = _mm512_fmadd_ps(code, scale, *sum);
                    }
                }
            }
        }
    }
}

/// Prefetches the rows' bytes from `fetched` up to `end`.
#[inline(always)]
fn fetch(rows: &Lanes, fetched: &mut usize, end: usize) {
    while *fetched < end {
        for row in &rows[..ROWS] {
            prefetch(row.wrapping_add(*fetched));
        }
        *fetched += 64;
    }
}

fn stripes<'a>(input: &[InputGroup], zero: f32, scratch: &'a mut Scratch) -> &'a [Stripe] {
    let room = scratch.panel.take(input.len().div_ceil(BLOCKS) * size_of::<Stripe>() / size_of::<f32>());
    let stripes: &mut [Stripe] = bytemuck::cast_slice_mut(room);
    if let Some(last) = stripes.last_mut() {
        *last = Stripe::default();
    }
    for ([low, high, scale, bias], groups) in stripes.iter_mut().zip(input.chunks(BLOCKS)) {
        for (block, group) in groups.iter().enumerate() {
            [low[block], high[block]] = bytemuck::cast(group.quads);
            (scale[block], bias[block]) = ([group.scale.to_bits(); 4], [(-zero * group.sum).to_bits(); 4]);
        }
    }
    stripes
}

/// # Safety
/// The CPU must have the instructions, the rows must have the format, and `input` a group for each of their blocks.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub unsafe fn multiply<const BYTES: usize>(
    rows: &Rows<'_>,
    input: &[InputGroup],
    scratch: &mut Scratch,
    sums: &mut Sums,
) {
    let zero = if BYTES == Q4_0 { 8.0 } else { 128.0 };
    let (whole, ragged) = stripes(input, zero, scratch).split_at(input.len() / BLOCKS);
    let (deal, len) = (rows.streamed(ROWS), rows.row_bytes % (BLOCKS * BYTES));
    let out = sums.start(1, rows, &deal);
    for round in 0..deal.rounds {
        let (lanes, ahead) = (rows.lanes(&deal, round, 0, ROWS), rows.ahead(&deal, round));
        let (mut totals, mut offset, mut fetched) = (_mm_setzero_ps(), 0, 0);
        for stripe in whole {
            fetch(&ahead, &mut fetched, offset + BLOCKS * BYTES);
            totals = Step::<false> { rows: &lanes, offset, len }.multiply::<BYTES>(stripe, totals);
            offset += BLOCKS * BYTES;
        }
        if let [stripe] = ragged {
            fetch(&ahead, &mut fetched, offset + len);
            totals = Step::<true> { rows: &lanes, offset, len }.multiply::<BYTES>(stripe, totals);
        }
        for (row, total) in bytemuck::cast::<_, [f32; ROWS]>(totals).into_iter().enumerate() {
            out[deal.position(round, row)] = total;
        }
    }
}

/// A low and a high nibble become floats in one instruction: at this place among the bits of this number, which they
/// are thereby added to. Larger numbers would spare shifts, but cost the sums too many digits.
const BASES: [(f32, u32); 2] = [(256.0, 15), (16.0, 19)];

/// The sums for a step of Q4_0, with a block in each quarter of each vector.
#[derive(Clone, Copy)]
#[repr(C)]
struct StepSums {
    /// Lane `i` of a quarter of `columns[half][byte]` is for column `16 * half + 4 * i + byte`.
    columns: [[__m512; 4]; 2],
    scales: __m512,
}

/// Adds each row times its factor to `out`.
///
/// # Safety
/// The CPU must have the instructions, and the rows must be Q4_0.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub unsafe fn add_rows(rows: &Rows<'_>, factors: &[f32], out: &mut [f32], scratch: &mut Scratch) {
    const STEP: usize = BLOCKS * Q4_0;
    let room = scratch.panel.take(rows.row_bytes.div_ceil(STEP) * size_of::<StepSums>() / size_of::<f32>());
    room.fill(0.0);
    // SAFETY: the room is aligned, and any bits are valid for vectors.
    let all =
        unsafe { std::slice::from_raw_parts_mut(room.as_mut_ptr().cast::<StepSums>(), rows.row_bytes.div_ceil(STEP)) };
    let (deal, len) = (rows.adjacent(ROWS), rows.row_bytes % STEP);
    for (round, factors) in factors.chunks(ROWS).enumerate() {
        let (lanes, ahead) = (rows.lanes(&deal, round, 0, ROWS), rows.ahead(&deal, round));
        let mut padded = [0.0; ROWS];
        padded.iter_mut().zip(factors).for_each(|(padded, factor)| *padded = *factor);
        let (factors, mut fetched) = (_mm512_broadcast_f32x4(bytemuck::cast(padded)), 0);
        for (index, stored) in all.iter_mut().enumerate() {
            let (offset, mut sums) = (index * STEP, *stored);
            fetch(&ahead, &mut fetched, offset + STEP);
            match offset + STEP <= rows.row_bytes {
                true => Step::<false> { rows: &lanes, offset, len }.add(factors, &mut sums),
                false => Step::<true> { rows: &lanes, offset, len }.add(factors, &mut sums),
            }
            *stored = sums;
        }
    }
    for (sums, out) in all.iter().zip(out.chunks_mut(BLOCKS * GROUP)) {
        for (half, (base, _)) in BASES.into_iter().enumerate() {
            let mut columns = [_mm512_setzero_si512(); 4];
            for (column, &sum) in columns.iter_mut().zip(&sums.columns[half]) {
                *column = _mm512_castps_si512(_mm512_fnmadd_ps(sums.scales, _mm512_set1_ps(base + 8.0), sum));
            }
            // SAFETY: the types are of one size, and any bits are valid for them.
            let fours = unsafe { transmute::<[__m512i; 4], [[__m128; BLOCKS]; 4]>(Avx512(()).transpose(columns)) };
            for (block, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
                for (out, fours) in out[16 * half..].as_chunks_mut::<4>().0.iter_mut().zip(&fours) {
                    *out = bytemuck::cast(_mm_add_ps(bytemuck::cast(*out), fours[block]));
                }
            }
        }
    }
}
