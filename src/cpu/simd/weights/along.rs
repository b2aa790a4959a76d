//! The transposed product for one token, with the lanes along a row: each holds one of its consecutive blocks.
//!
//! With a row in each lane the lanes would have to be added to each other. This way the same unpackers feed sums that
//! are put in order only once, at the end. It suits rows that are whole vectors of 32-weight blocks.

use super::formats::{Block, Codes, Format, Group, Sink};
use super::input::GROUP;
use super::vector::{Kernel, Lanes, MAX_LANES, Simd, prefetch_run};
use std::marker::PhantomData;

/// `LANES` addresses, `stride` bytes apart.
#[inline(always)]
fn strided<S: Simd>(first: *const u8, stride: usize) -> Lanes {
    let mut lanes = [first; MAX_LANES];
    for (lane, address) in lanes[..S::LANES].iter_mut().enumerate() {
        *address = first.wrapping_add(lane * stride);
    }
    lanes
}

/// Vectors in a [`StripSums`].
pub const STRIP_SUMS: usize = GROUP + 1;

/// Sums of multiples of a strip: a vector of blocks. `columns[i]` has each block's column `i`, shifted up by [`place_of`].
#[repr(C)]
struct StripSums<S: Simd> {
    columns: [S::Float; GROUP],
    offset: S::Float,
}

/// A code is converted where it lies in its word, unless its top bit would be taken wrongly for a sign, or not for one.
#[inline(always)]
fn place_of<S: Simd, C: Codes>(column: usize) -> usize {
    match (C::SIGNED, S::UNSIGNED_CODES) {
        (true, false) => 24,
        (true, true) => 8 * (column % 4 % 3),
        (false, _) => 8 * (column % 4),
    }
}

pub struct AlongAddArgs {
    pub row: *const u8,
    /// A row whose matching bytes are prefetched meanwhile.
    pub ahead: *const u8,
    pub factor: f32,
    /// Aligned sums for `count` strips, which is the length of the row.
    pub sums: *mut f32,
    pub count: usize,
}

/// Adds a multiple of a row to sums that [`Unstripe`] later puts in order.
pub struct AlongAdd<F>(PhantomData<F>);

struct StripAdder<'a, S: Simd> {
    factor: S::Float,
    sums: &'a mut StripSums<S>,
}

impl<S: Simd> Sink<S> for StripAdder<'_, S> {
    #[inline(always)]
    fn take<C: Codes>(&mut self, simd: S, group: &Group<S>) {
        let scale = simd.mul(group.halves[0].scale, self.factor);
        self.sums.offset = simd.mul_add(group.halves[0].offset, self.factor, self.sums.offset);
        unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            for (byte, sum) in self.sums.columns[4 * quad..][..4].iter_mut().enumerate() {
                let place = place_of::<S, C>(byte);
                let moved = match place >= 8 * byte {
                    true => simd.shift_left(group.quads[quad], place - 8 * byte),
                    false => simd.shift_right(group.quads[quad], 8 * byte - place),
                };
                let code = simd.and(moved, simd.int(255 << place));
                *sum = simd.mul_add(simd.convert(code), scale, *sum);
            }
        });
    }
}

impl<F: Format> Kernel for AlongAdd<F> {
    type Args = AlongAddArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &AlongAddArgs) {
        let AlongAddArgs { row, ahead, factor, sums, count } = *args;
        let bytes = F::DTYPE.block_bytes();
        for index in 0..count {
            let offset = index * S::LANES * bytes;
            prefetch_run(ahead.wrapping_add(offset), S::LANES * bytes);
            let blocks = strided::<S>(row.wrapping_add(offset), bytes);
            // SAFETY: every access stays within the extents that `AlongAddArgs` describes.
            let (block, sums) =
                unsafe { (Block::consecutive(&blocks, bytes), &mut *sums.cast::<StripSums<S>>().add(index)) };
            F::unpack(simd, block, &mut StripAdder { factor: simd.float(factor), sums });
        }
    }
}

pub struct UnstripeArgs {
    /// What [`AlongAdd`] left.
    pub sums: *const f32,
    pub count: usize,
    /// A row of floats, which is added to.
    pub out: *mut f32,
}

/// Adds the sums of strips to a row, in column order.
pub struct Unstripe<C>(PhantomData<C>);

impl<C: Codes> Kernel for Unstripe<C> {
    type Args = UnstripeArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &UnstripeArgs) {
        let UnstripeArgs { sums, count, out } = *args;
        for index in 0..count {
            let sums = sums.wrapping_add(index * STRIP_SUMS * S::LANES);
            for first in (0..GROUP).step_by(S::LANES) {
                let mut units = [0.0; MAX_LANES];
                for (lane, unit) in units.iter_mut().enumerate() {
                    *unit = 1.0 / (1u32 << place_of::<S, C>(first + lane)) as f32;
                }
                let columns = strided::<S>(sums.wrapping_add(first * S::LANES).cast(), 4 * S::LANES);
                for fourth in (0..S::LANES).step_by(4) {
                    // SAFETY: every access stays within the extents that `UnstripeArgs` describes. With fewer than
                    // four lanes the gather reads on into the next sums, for which callers leave room.
                    unsafe {
                        let blocks = simd.gather_words(&columns, 4 * fourth);
                        for (block, values) in (fourth..S::LANES).zip(blocks) {
                            let out = out.add((index * S::LANES + block) * GROUP + first);
                            let offset = simd.float(*sums.add(GROUP * S::LANES + block));
                            let values = simd.mul_add(simd.reinterpret(values), simd.load(units.as_ptr()), offset);
                            simd.store(out, simd.add(values, simd.load(out)));
                        }
                    }
                }
            }
        }
    }
}
