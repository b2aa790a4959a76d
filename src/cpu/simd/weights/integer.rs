//! Kernels for quantized weights. Two are compiled for each format; the rest work on unpacked groups.

use super::float::DOT_TOKENS;
use super::formats::{Block, Codes, Format, Group, Sink};
use super::input::{GROUP, InputGroup};
use super::vector::{Kernel, Lanes, MAX_LANES, Simd, prefetch, prefetch_run};
use std::marker::PhantomData;

/// Bytes in an unpacked [`Group`], for each lane.
pub const GROUP_BYTES: usize = 48;

/// The same run of whole blocks in each lane's row.
#[derive(Clone, Copy)]
pub struct Run {
    pub rows: *const Lanes,
    /// Rows whose matching bytes are prefetched meanwhile, or null.
    pub ahead: *const Lanes,
    /// Byte offsets within a row.
    pub start: usize,
    pub end: usize,
}

/// Prefetches a large block of a few rows with each group. All at once, the requests would stall the arithmetic.
struct Prefetcher<'a, K> {
    sink: &'a mut K,
    ahead: Option<&'a Lanes>,
    start: usize,
    bytes: usize,
    lane: usize,
}

impl<S: Simd, K: Sink<S>> Sink<S> for Prefetcher<'_, K> {
    #[inline(always)]
    fn take<C: Codes>(&mut self, simd: S, group: &Group<S>) {
        if let Some(ahead) = self.ahead {
            for _ in 0..S::LANES.div_ceil(8) {
                prefetch_run(ahead[self.lane % S::LANES].wrapping_add(self.start), self.bytes);
                self.lane += 1;
            }
        }
        self.sink.take::<C>(simd, group);
    }
}

/// # Safety
/// The run must be readable, and `sink` must have room for its groups.
#[inline(always)]
unsafe fn walk<S: Simd, F: Format>(simd: S, run: Run, sink: &mut impl Sink<S>) {
    let bytes = F::DTYPE.block_bytes();
    // SAFETY: the caller's promise.
    let (rows, ahead) = unsafe { (*run.rows, run.ahead.as_ref()) };
    let mut start = run.start;
    if F::DTYPE.block_len() > GROUP {
        let mut sink = Prefetcher { sink, ahead, start, bytes, lane: 0 };
        while start < run.end {
            (sink.start, sink.lane) = (start, 0);
            // SAFETY: the block lies within the run.
            F::unpack(simd, unsafe { Block::new(&rows, start, bytes) }, &mut sink);
            start += bytes;
        }
        return;
    }

    // Small blocks spend a tenth of their instructions on the loop, so each case has one of its own.
    if start == 0 && run.end > 0 {
        // SAFETY: as above.
        F::unpack(simd, unsafe { Block::new(&rows, 0, bytes) }, sink);
        start = bytes;
    }
    if let Some(ahead) = ahead {
        // A line of every row in turn: several streams keep more requests in flight than one.
        for line in (run.start..run.end).step_by(64) {
            for row in &ahead[..S::LANES] {
                prefetch(row.wrapping_add(line));
            }
            while start < run.end.min(line + 64) {
                // SAFETY: as above, and it is not the first of its row.
                F::unpack(simd, unsafe { Block::later(&rows, start, bytes) }, sink);
                start += bytes;
            }
        }
    }
    while start < run.end {
        // SAFETY: as above.
        F::unpack(simd, unsafe { Block::later(&rows, start, bytes) }, sink);
        start += bytes;
    }
}

/// Adds the products of `R` groups of weights and `T` groups of inputs to `totals`. This is the inner loop of both
/// generation and prompts, so a token's result has the same bits in either.
#[inline(always)]
fn accumulate<S: Simd, C: Codes, const R: usize, const T: usize>(
    simd: S,
    weights: [&Group<S>; R],
    inputs: [&InputGroup; T],
    totals: &mut [[S::Float; R]; T],
) {
    let quads = 8 / C::SCALES;
    // A lone sum is cut in two, or each product would wait for the one before.
    let depth = if S::NARROW_DOT {
        C::DEPTH
    } else if R * T == 1 {
        4
    } else {
        quads
    };
    unrolled!(for half in [0, 1] {
        if half < C::SCALES {
            let (mut sums, mut partials) = ([[simd.int(0); R]; T], [[simd.int(0); R]; T]);
            unrolled!(for step in [0, 1, 2, 3, 4, 5, 6, 7] {
                if step < quads {
                    add_quad::<S, C, R, T>(simd, weights, inputs, half * quads + step, &mut partials);
                    if (step + 1).is_multiple_of(depth) {
                        drain::<S, C>(simd, partials.as_flattened_mut(), sums.as_flattened_mut());
                    }
                }
            });
            add_scaled::<S, C, R, T>(simd, weights, inputs, half, &sums, totals);
        }
    });
}

#[inline(always)]
fn add_quad<S: Simd, C: Codes, const R: usize, const T: usize>(
    simd: S,
    weights: [&Group<S>; R],
    inputs: [&InputGroup; T],
    quad: usize,
    partials: &mut [[S::Int; R]; T],
) {
    let mut codes = [simd.int(0); R];
    for r in 0..R {
        codes[r] = weights[r].quads[quad];
    }
    for t in 0..T {
        let input = simd.int(inputs[t].quads[quad]);
        for r in 0..R {
            let partial = match C::SIGNED {
                true => simd.dot_signed(partials[t][r], codes[r], input),
                false => simd.dot(partials[t][r], codes[r], input),
            };
            partials[t][r] = if T > 1 || quad % 4 == 3 { simd.pin(partial) } else { partial };
        }
    }
}

/// Moves partial sums to full ones.
#[inline(always)]
fn drain<S: Simd, C: Codes>(simd: S, partials: &mut [S::Int], sums: &mut [S::Int]) {
    for (partial, sum) in partials.iter_mut().zip(sums) {
        *sum = simd.add_int(*sum, if C::SIGNED { *partial } else { simd.widen(*partial) });
        *partial = simd.int(0);
    }
}

#[inline(always)]
fn add_scaled<S: Simd, C: Codes, const R: usize, const T: usize>(
    simd: S,
    weights: [&Group<S>; R],
    inputs: [&InputGroup; T],
    half: usize,
    sums: &[[S::Int; R]; T],
    totals: &mut [[S::Float; R]; T],
) {
    for t in 0..T {
        let input_sum = simd.float(if C::SCALES == 1 { inputs[t].sum } else { inputs[t].half_sums[half] });
        for r in 0..R {
            let (affine, total) = (&weights[r].halves[half], &mut totals[t][r]);
            if C::CENTRED || (C::SIGNED && S::UNSIGNED_CODES) {
                let bias = simd.float(if C::CENTRED { inputs[t].bias } else { -128.0 * inputs[t].sum });
                let sum = simd.mul_add(simd.convert(sums[t][r]), simd.float(inputs[t].scale), bias);
                *total = simd.add(*total, simd.mul(affine.scale, sum));
                continue;
            }
            if !C::SIGNED {
                *total = simd.mul_add(affine.offset, input_sum, *total);
            }
            let scale = simd.mul(affine.scale, simd.float(inputs[t].scale));
            *total = simd.mul_add(simd.convert(sums[t][r]), scale, *total);
        }
    }
}

pub struct DotArgs {
    pub run: Run,
    /// For each token, one group for each of the run's.
    pub inputs: [*const InputGroup; DOT_TOKENS],
    /// For each token, one sum for each lane.
    pub out: *mut [[f32; MAX_LANES]; DOT_TOKENS],
}

/// `T` tokens times a row in each lane, straight from the file's bytes.
pub struct Dot<F, const T: usize>(PhantomData<F>);

struct Multiplier<S: Simd, const T: usize> {
    inputs: [*const InputGroup; DOT_TOKENS],
    group: usize,
    totals: [[S::Float; 1]; T],
}

impl<S: Simd, const T: usize> Sink<S> for Multiplier<S, T> {
    #[inline(always)]
    fn take<C: Codes>(&mut self, simd: S, group: &Group<S>) {
        // SAFETY: `DotArgs` has an input for each token and group.
        let inputs = std::array::from_fn(|t| unsafe { &*self.inputs[t].add(self.group) });
        accumulate::<S, C, 1, T>(simd, [group], inputs, &mut self.totals);
        self.group += 1;
    }
}

impl<F: Format, const T: usize> Kernel for Dot<F, T> {
    type Args = DotArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &DotArgs) {
        let mut sink = Multiplier::<S, T> { inputs: args.inputs, group: 0, totals: [[simd.float(0.0)]; T] };
        // SAFETY: the caller's promise.
        unsafe {
            walk::<S, F>(simd, args.run, &mut sink);
            for (t, [total]) in sink.totals.into_iter().enumerate() {
                simd.store((*args.out)[t].as_mut_ptr(), total);
            }
        }
    }
}

pub struct UnpackArgs {
    pub run: Run,
    /// Aligned room for the run's groups.
    pub panel: *mut u8,
}

/// Stores a run as groups, for the kernels below.
pub struct Unpack<F>(PhantomData<F>);

struct Storer<S: Simd>(*mut Group<S>);

impl<S: Simd> Sink<S> for Storer<S> {
    #[inline(always)]
    fn take<C: Codes>(&mut self, _: S, group: &Group<S>) {
        // SAFETY: `UnpackArgs` has room for each group.
        let stored = unsafe { &mut *self.0 };
        stored.quads = group.quads;
        stored.halves[0] = group.halves[0];
        if C::SCALES == 2 {
            stored.halves[1] = group.halves[1];
        }
        self.0 = self.0.wrapping_add(1);
    }
}

impl<F: Format> Kernel for Unpack<F> {
    type Args = UnpackArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &UnpackArgs) {
        const { assert!(size_of::<Group<S>>() == GROUP_BYTES * S::LANES) };
        // SAFETY: the caller's promise.
        unsafe { walk::<S, F>(simd, args.run, &mut Storer::<S>(args.panel.cast())) }
    }
}

pub struct TileArgs {
    /// Two panels of `groups` groups each.
    pub panels: [*const u8; 2],
    pub groups: usize,
    /// The first token's groups; each later token's come `input_stride` groups on.
    pub input: *const InputGroup,
    pub input_stride: usize,
    /// The first token's `2 * LANES` sums, which are added to; each later token's come `out_stride` values on.
    pub out: *mut f32,
    pub out_stride: usize,
}

/// `T` tokens times two panels.
pub struct Tile<C, const T: usize>(PhantomData<C>);

impl<C: Codes, const T: usize> Kernel for Tile<C, T> {
    type Args = TileArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &TileArgs) {
        let TileArgs { panels: [first, second], groups, input, input_stride, out, out_stride } = *args;
        let (first, second) = (first.cast::<Group<S>>(), second.cast::<Group<S>>());
        // SAFETY: every access stays within the extents that `TileArgs` describes.
        unsafe {
            let mut totals = [[simd.float(0.0); 2]; T];
            for (t, totals) in totals.iter_mut().enumerate() {
                *totals = [simd.load(out.add(t * out_stride)), simd.load(out.add(t * out_stride + S::LANES))];
            }
            for group in 0..groups {
                let mut inputs = [&*input; T];
                for (t, token) in inputs.iter_mut().enumerate() {
                    *token = &*input.add(t * input_stride + group);
                }
                accumulate::<S, C, 2, T>(simd, [&*first.add(group), &*second.add(group)], inputs, &mut totals);
                if 4 * T >= S::REGISTERS {
                    // The integer sums need the registers, so these are better off in memory.
                    std::hint::black_box(&mut totals);
                }
            }
            for (t, totals) in totals.iter().enumerate() {
                simd.store(out.add(t * out_stride), totals[0]);
                simd.store(out.add(t * out_stride + S::LANES), totals[1]);
            }
        }
    }
}

/// Half a group, back in row order: `scales[lane] * codes[lane][i] + offsets[lane]`.
struct HalfRows {
    codes: [[i8; 16]; MAX_LANES],
    scales: [f32; MAX_LANES],
    offsets: [f32; MAX_LANES],
}

impl HalfRows {
    const ZERO: Self = Self { codes: [[0; 16]; MAX_LANES], scales: [0.0; MAX_LANES], offsets: [0.0; MAX_LANES] };

    /// Takes a half of `group`, multiplied by each lane's factor, and returns the offsets too.
    #[inline(always)]
    fn set<S: Simd>(&mut self, simd: S, group: &Group<S>, half: usize, scales: usize, factors: S::Float) -> S::Float {
        let (quads, affine) = (&group.quads[4 * half..], &group.halves[half * (scales - 1)]);
        simd.scatter_words([quads[0], quads[1], quads[2], quads[3]], &mut self.codes);
        let offsets = simd.mul(affine.offset, factors);
        // SAFETY: both arrays have room for any vector.
        unsafe {
            simd.store(self.scales.as_mut_ptr(), simd.mul(affine.scale, factors));
            simd.store(self.offsets.as_mut_ptr(), offsets);
        }
        // Left to itself the compiler keeps all this in registers, and shuffles it at several times the cost of loads.
        std::hint::black_box(self);
        offsets
    }
}

pub struct RowsArgs {
    pub panel: *const u8,
    pub groups: usize,
    /// [`Codes::SCALES`] of the panel's format.
    pub scales: usize,
    /// What each lane's row is multiplied by.
    pub factors: [f32; MAX_LANES],
    /// 32 values for each group. [`Expand`] writes a row for each lane, `out_stride` values apart.
    pub out: *mut f32,
    pub out_stride: usize,
}

/// Adds a panel's rows to one row of floats.
pub struct AddRows;

impl Kernel for AddRows {
    type Args = RowsArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &RowsArgs) {
        let mut rows = [HalfRows::ZERO; 2];
        // SAFETY: every access stays within the extents that `RowsArgs` describes, or within `rows`.
        unsafe {
            let factors = simd.load(args.factors.as_ptr());
            for index in 0..args.groups {
                let group = &*args.panel.cast::<Group<S>>().add(index);
                for (half, rows) in rows.iter_mut().enumerate() {
                    let offset = simd.sum(rows.set(simd, group, half, args.scales, factors));
                    for col in (0..16).step_by(S::LANES) {
                        let out = args.out.add(index * GROUP + 16 * half + col);
                        let mut total = simd.load(out);
                        for lane in 0..S::LANES {
                            let codes = simd.load_codes(rows.codes[lane].as_ptr().add(col));
                            total = simd.mul_add(codes, simd.float(rows.scales[lane]), total);
                        }
                        simd.store(out, simd.add(simd.float(offset), total));
                    }
                }
            }
        }
    }
}

/// Writes a panel's rows as floats.
pub struct Expand;

impl Kernel for Expand {
    type Args = RowsArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(simd: S, args: &RowsArgs) {
        let mut rows = HalfRows::ZERO;
        // SAFETY: every access stays within the extents that `RowsArgs` describes, or within `rows`.
        unsafe {
            let factors = simd.load(args.factors.as_ptr());
            for half in 0..2 * args.groups {
                rows.set(simd, &*args.panel.cast::<Group<S>>().add(half / 2), half % 2, args.scales, factors);
                for lane in 0..S::LANES {
                    let (scale, offset) = (simd.float(rows.scales[lane]), simd.float(rows.offsets[lane]));
                    for col in (0..16).step_by(S::LANES) {
                        let weights = simd.mul_add(simd.load_codes(rows.codes[lane].as_ptr().add(col)), scale, offset);
                        simd.store(args.out.add(lane * args.out_stride + 16 * half + col), weights);
                    }
                }
            }
        }
    }
}
