//! Several tokens: a strip of some inputs is unpacked to a panel once, and every token is multiplied by that.

use super::super::float::Element;
use super::super::vector::{Kernel, Simd};
use super::codes::{Codes, Headers, first_output, parts};
use super::{GROUP, InputGroup};
use hearth_base::quant::columns::STRIP;
use std::marker::PhantomData;

/// Words of a panel for each input. Floats take them all. Codes take a quarter, and each group's scales and offsets
/// follow its fours.
pub const PANEL_WORDS: usize = STRIP;

pub struct UnpackArgs {
    /// The strip in the first input's row.
    pub codes: *const u8,
    pub row_bytes: usize,
    /// Whole groups, within one block or made of whole blocks.
    pub inputs: usize,
    /// Those of the first input, and the strip's first output.
    pub headers: Headers,
    pub output: usize,
    pub panel: *mut f32,
}

pub struct TileArgs {
    pub panel: *const f32,
    pub inputs: usize,
    /// The first token's inputs in both forms, and how many a token has.
    pub groups: *const InputGroup,
    pub floats: *const f32,
    pub width: usize,
    /// A strip of sums for each token.
    pub sums: *mut f32,
    pub stride: usize,
}

pub struct Unpack<C>(PhantomData<C>);

impl<const INDEX: usize> Kernel for Unpack<Codes<INDEX>> {
    type Args = UnpackArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &UnpackArgs) {
        let (coding, quads) = (Codes::<INDEX>::CODING, Codes::<INDEX>::QUADS);
        let (mut headers, mut panel, mut row) = (args.headers, args.panel, args.codes);
        for _ in 0..args.inputs / (4 * quads) {
            // SAFETY: the rows have the strip, the headers its outputs, and the panel has room for the inputs.
            unsafe {
                for _ in 0..quads {
                    let rows = [row, row.add(args.row_bytes), row.add(2 * args.row_bytes), row.add(3 * args.row_bytes)];
                    for part in 0..parts::<S>() {
                        for (vector, codes) in Codes::<INDEX>::quad(simd, &rows, 0, part).into_iter().enumerate() {
                            simd.store(panel.add(first_output::<S>(part, vector)), simd.reinterpret(codes));
                        }
                    }
                    (row, panel) = (row.wrapping_add(4 * args.row_bytes), panel.add(STRIP));
                }
                for output in (0..STRIP).step_by(S::LANES) {
                    let [scale, offset] = Codes::<INDEX>::factors(simd, headers, args.output + output);
                    simd.store(panel.add(output), scale);
                    if Codes::<INDEX>::HAS_OFFSET {
                        simd.store(panel.add(STRIP + output), offset);
                    }
                }
                panel = panel.add(2 * STRIP);
            }
            headers.group += 1;
            if coding.block_of(headers.group * 4 * quads) > 0 {
                headers.start = headers.start.wrapping_add(coding.header_bytes() * headers.outputs);
                headers.group = 0;
            }
        }
    }
}

/// Adds the products of `T` tokens with a panel to their sums.
pub struct Tile<C, const T: usize>(PhantomData<C>);

impl<const INDEX: usize, const T: usize> Kernel for Tile<Codes<INDEX>, T> {
    type Args = TileArgs;

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run<S: Simd>(simd: S, args: &TileArgs) {
        let (quads, stride) = (Codes::<INDEX>::QUADS, args.width / GROUP);
        for output in (0..STRIP).step_by(2 * S::LANES) {
            // SAFETY: the panel holds the inputs, each token has as many, and the sums are a strip wide.
            unsafe {
                let mut sums = load_sums::<S, T>(args, output);
                for group in 0..args.inputs / (4 * quads) {
                    let panel = args.panel.add(group * (quads + 2) * STRIP + output);
                    let (inputs, first) = (args.groups.add(group * quads / 8), group * quads % 8);
                    let mut partial = [[simd.int(0); 2]; T];
                    for quad in 0..quads {
                        let codes = panel.add(quad * STRIP).cast::<[S::Int; 2]>().read_unaligned();
                        for token in 0..T {
                            let inputs = simd.int(*(*inputs.add(token * stride)).quads.get_unchecked(first + quad));
                            for side in 0..2 {
                                let sum = Codes::<INDEX>::dot(simd, partial[token][side], codes[side], inputs);
                                partial[token][side] = simd.pin(sum);
                            }
                        }
                    }
                    for token in 0..T {
                        let inputs = &*inputs.add(token * stride);
                        let own = [inputs.scale, if quads == 8 { inputs.sum } else { inputs.half_sums[group % 2] }];
                        for side in 0..2 {
                            let scales = panel.add(quads * STRIP + side * S::LANES);
                            let factors = [simd.load(scales), simd.load(scales.add(STRIP))];
                            sums[token][side] =
                                Codes::<INDEX>::finish(simd, sums[token][side], partial[token][side], factors, own);
                        }
                    }
                }
                store_sums::<S, T>(args, output, sums);
            }
        }
    }
}

/// # Safety
/// `T` tokens must have two vectors of sums from `output` on.
#[inline(always)]
unsafe fn load_sums<S: Simd, const T: usize>(args: &TileArgs, output: usize) -> [[S::Float; 2]; T] {
    // SAFETY: the caller's promise.
    unsafe {
        let mut sums = [args.sums.add(output).cast::<[S::Float; 2]>().read_unaligned(); T];
        for (token, sums) in sums.iter_mut().enumerate() {
            *sums = args.sums.add(token * args.stride + output).cast::<[S::Float; 2]>().read_unaligned();
        }
        sums
    }
}

/// # Safety
/// As for [`load_sums`].
#[inline(always)]
unsafe fn store_sums<S: Simd, const T: usize>(args: &TileArgs, output: usize, sums: [[S::Float; 2]; T]) {
    for (token, sums) in sums.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { args.sums.add(token * args.stride + output).cast::<[S::Float; 2]>().write_unaligned(sums) };
    }
}

pub struct UnpackFloats<E>(PhantomData<E>);

impl<E: Element> Kernel for UnpackFloats<E> {
    type Args = UnpackArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &UnpackArgs) {
        for input in 0..args.inputs {
            for output in (0..STRIP).step_by(S::LANES) {
                // SAFETY: the rows have the strip, and the panel has room for the inputs.
                unsafe {
                    let weights = E::load(simd, args.codes.add(input * args.row_bytes), output);
                    simd.store(args.panel.add(input * STRIP + output), weights);
                }
            }
        }
    }
}

pub struct TileFloats<const T: usize>;

impl<const T: usize> Kernel for TileFloats<T> {
    type Args = TileArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &TileArgs) {
        for output in (0..STRIP).step_by(2 * S::LANES) {
            // SAFETY: as for `Tile`.
            unsafe {
                let mut sums = load_sums::<S, T>(args, output);
                for input in 0..args.inputs {
                    let weights = args.panel.add(input * STRIP + output).cast::<[S::Float; 2]>().read_unaligned();
                    for (token, sums) in sums.iter_mut().enumerate() {
                        let value = simd.float(*args.floats.add(token * args.width + input));
                        *sums = [simd.mul_add(weights[0], value, sums[0]), simd.mul_add(weights[1], value, sums[1])];
                    }
                }
                store_sums::<S, T>(args, output, sums);
            }
        }
    }
}
