//! One token: only the rows of inputs that are not zero are read, straight from the matrix.

use super::super::float::Element;
use super::super::vector::{Kernel, Simd, prefetch};
use super::codes::{Codes, Headers, first_output, parts};
use super::{Ahead, GROUP};
use hearth_base::quant::columns::STRIP;
use std::marker::PhantomData;

/// Inputs whose rows are read together. For integer codes they share their scales.
#[derive(Clone, Copy)]
pub struct Step {
    /// Beyond `count`, to the end of a four, any row that is read anyway.
    pub inputs: [u32; GROUP],
    pub count: usize,
    /// For integer codes: the inputs' own codes, then zeros; and their scale and sum.
    pub codes: [u8; GROUP],
    pub factors: [f32; 2],
    /// For floats: the inputs' values.
    pub values: [f32; FLOAT_STEP],
}

/// The most inputs in a step over floats.
pub const FLOAT_STEP: usize = 16;

impl Step {
    pub const EMPTY: Self =
        Self { inputs: [0; GROUP], count: 0, codes: [0; GROUP], factors: [0.0; 2], values: [0.0; FLOAT_STEP] };
}

pub struct AddArgs {
    pub step: *const Step,
    /// Where the band starts in input 0's row, after which every row has `strips` strips.
    pub start: *const u8,
    pub row_bytes: usize,
    /// With `first` as the first output.
    pub headers: Headers,
    pub first: usize,
    pub strips: usize,
    /// The step to prefetch meanwhile, and the band's start in its headers.
    pub next: *const Step,
    pub next_headers: *const u8,
    /// A sum for each output of the strips.
    pub sums: *mut f32,
}

impl AddArgs {
    /// The step, its rows, and what comes next.
    ///
    /// # Safety
    /// Both steps must be readable.
    #[inline(always)]
    unsafe fn steps(&self) -> (&Step, [*const u8; GROUP], Ahead) {
        // SAFETY: the caller's promise.
        let (step, next) = unsafe { (&*self.step, &*self.next) };
        let ahead = Ahead {
            rows: rows_of(self.start, self.row_bytes, &next.inputs),
            count: next.count,
            headers: self.next_headers,
        };
        (step, rows_of(self.start, self.row_bytes, &step.inputs), ahead)
    }
}

#[inline(always)]
pub fn rows_of(start: *const u8, row_bytes: usize, inputs: &[u32; GROUP]) -> [*const u8; GROUP] {
    let mut rows = [start; GROUP];
    for (row, &input) in rows.iter_mut().zip(inputs) {
        *row = start.wrapping_add(input as usize * row_bytes);
    }
    rows
}

/// Adds a step's products to the sums.
pub struct Add<C>(PhantomData<C>);

impl<const INDEX: usize> Kernel for Add<Codes<INDEX>> {
    type Args = AddArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &AddArgs) {
        // SAFETY: the caller's promise.
        let (step, rows, ahead) = unsafe { args.steps() };
        let bits = Codes::<INDEX>::BITS;
        // Rows a multiple of 4 KiB apart push each other out of the L1 cache, so a line's strips are read in one visit.
        let run = if S::REGISTERS < 32 || bits > 4 { 1 } else { (8 / bits).min(4) };
        let mut strip = 0;
        while strip < args.strips {
            let len = if strip + run <= args.strips { run } else { 1 };
            for strip in strip..strip + len {
                ahead.prefetch(strip, 8 * bits, const { Codes::<INDEX>::CODING.header_bytes() });
            }
            // SAFETY: the band has these strips.
            unsafe {
                match len {
                    1 => add_strips::<S, INDEX, 1>(simd, args, step, &rows, strip),
                    _ if run == 2 => add_strips::<S, INDEX, 2>(simd, args, step, &rows, strip),
                    _ => add_strips::<S, INDEX, 4>(simd, args, step, &rows, strip),
                }
            }
            strip += len;
        }
    }
}

/// # Safety
/// The rows, the headers and the sums must have `N` strips from `first` on.
#[inline(always)]
unsafe fn add_strips<S: Simd, const INDEX: usize, const N: usize>(
    simd: S,
    args: &AddArgs,
    step: &Step,
    rows: &[*const u8; GROUP],
    first: usize,
) {
    for part in 0..parts::<S>() {
        let mut partial = [[simd.int(0); 4]; N];
        for (rows, inputs) in rows.as_chunks().0.iter().zip(step.codes.as_chunks().0).take(step.count.div_ceil(4)) {
            let inputs = simd.int(u32::from_le_bytes(*inputs));
            unrolled!(for strip in [0, 1, 2, 3] {
                if let Some(partial) = partial.get_mut(strip) {
                    // SAFETY: the caller's promise.
                    let codes =
                        unsafe { Codes::<INDEX>::quad(simd, rows, (first + strip) * 8 * Codes::<INDEX>::BITS, part) };
                    for (partial, codes) in partial.iter_mut().zip(codes) {
                        *partial = Codes::<INDEX>::dot(simd, *partial, codes, inputs);
                    }
                }
            });
        }
        unrolled!(for strip in [0, 1, 2, 3] {
            if let Some(partial) = partial.get(strip) {
                unrolled!(for vector in [0, 1, 2, 3] {
                    let output = (first + strip) * STRIP + first_output::<S>(part, vector);
                    // SAFETY: the caller's promise.
                    unsafe {
                        let factors = Codes::<INDEX>::factors(simd, args.headers, args.first + output);
                        let sum = simd.load(args.sums.add(output));
                        let sum = Codes::<INDEX>::finish(simd, sum, partial[vector], factors, step.factors);
                        simd.store(args.sums.add(output), sum);
                    }
                });
            }
        });
    }
}

pub struct AddFloats<E>(PhantomData<E>);

impl<E: Element> Kernel for AddFloats<E> {
    type Args = AddArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &AddArgs) {
        // SAFETY: the caller's promise.
        let (step, rows, ahead) = unsafe { args.steps() };
        for strip in 0..args.strips {
            ahead.prefetch(strip, STRIP * E::BYTES, 0);
            for part in 0..parts::<S>() {
                let first = strip * STRIP + part * 4 * S::LANES;
                // SAFETY: the rows and the sums have the strip's outputs.
                unsafe {
                    let mut sums = args.sums.add(first).cast::<[S::Float; 4]>().read_unaligned();
                    for (&row, &value) in rows.iter().zip(&step.values[..step.count]) {
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            *sum = simd.mul_add(E::load(simd, row, first + vector * S::LANES), simd.float(value), *sum);
                        }
                    }
                    args.sums.add(first).cast::<[S::Float; 4]>().write_unaligned(sums);
                }
            }
        }
    }
}

impl Ahead {
    /// Asks for the lines that a strip of the rows starts, and for a strip's share of the headers.
    #[inline(always)]
    pub fn prefetch(&self, strip: usize, strip_bytes: usize, header_bytes: usize) {
        let end = (strip + 1) * strip_bytes;
        for offset in ((strip * strip_bytes).next_multiple_of(64)..end).step_by(64) {
            for row in &self.rows[..self.count] {
                prefetch(row.wrapping_add(offset));
            }
        }
        // Larger headers serve several steps, and the hardware sees those streams coming.
        if header_bytes == 2 {
            prefetch(self.headers.wrapping_add(2 * STRIP * strip));
            prefetch(self.headers.wrapping_add(2 * STRIP * strip + 64));
        }
    }
}
