//! One unpacker for each quantized format. Every lane holds a different row, so the code reads like scalar code.
//!
//! `hearth_base::quant` describes the layouts.

use super::vector::{Lanes, Simd};
use hearth_base::quant::{DType, FP4_DOUBLED, IQ4_VALUES};

/// 32 consecutive weights of each lane's row, as `scale * code + offset`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Group<S: Simd> {
    /// Four one-byte codes to a lane.
    pub quads: [S::Int; 8],
    /// The second is used only by [`Split`] codes.
    pub halves: [Affine<S>; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Affine<S: Simd> {
    pub scale: S::Float,
    pub offset: S::Float,
}

/// What the arithmetic must know about a format. Formats that agree on it share their tile kernel.
pub trait Codes {
    /// How many quads can be summed in 16 bits: each adds up to 2 * 127 times the largest code.
    const DEPTH: usize;
    /// Scales in a group.
    const SCALES: usize = 1;
    /// Whether codes are signed bytes, which need no offset unless [`Simd::UNSIGNED_CODES`] holds.
    const SIGNED: bool = false;
    /// Whether the offset is -8 times the scale, so that the input can bring its own share of it.
    const CENTRED: bool = false;
}

/// Codes below 16.
pub struct FourBit;
/// Codes below 16, of which 8 stands for zero.
pub struct Centred;
/// Codes below 32.
pub struct FiveBit;
/// Codes below 64, with a scale and offset for every 16.
pub struct Split;
pub struct Signed;

impl Codes for FourBit {
    const DEPTH: usize = 8;
}

impl Codes for Centred {
    const DEPTH: usize = 8;
    const CENTRED: bool = true;
}

impl Codes for FiveBit {
    const DEPTH: usize = 4;
}

impl Codes for Split {
    const DEPTH: usize = 2;
    const SCALES: usize = 2;
}

impl Codes for Signed {
    const DEPTH: usize = 8;
    const SIGNED: bool = true;
}

/// Takes a row's groups in order.
pub trait Sink<S: Simd> {
    fn take<C: Codes>(&mut self, simd: S, group: &Group<S>);
}

pub trait Format {
    const DTYPE: DType;
    type Codes: Codes;

    /// Gives `sink` every group of the block.
    fn unpack<S: Simd>(simd: S, block: Block<'_>, sink: &mut impl Sink<S>);
}

/// A block in each lane. Its bounds checks are on constants, and compile to nothing.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    rows: &'a Lanes,
    start: usize,
    len: usize,
    place: Place,
}

/// What else is readable around the blocks, which decides how cheaply their leading scales can be gathered.
#[derive(Clone, Copy)]
enum Place {
    Anywhere,
    Later,
    Consecutive,
}

impl<'a> Block<'a> {
    /// # Safety
    /// Every row must have `len` readable bytes from `start` on.
    #[inline(always)]
    pub unsafe fn new(rows: &'a Lanes, start: usize, len: usize) -> Self {
        Self { rows, start, len, place: Place::Anywhere }
    }

    /// # Safety
    /// As for [`new`](Self::new), and the 16 bytes before each block must be readable too.
    #[inline(always)]
    pub unsafe fn later(rows: &'a Lanes, start: usize, len: usize) -> Self {
        Self { rows, start, len, place: Place::Later }
    }

    /// # Safety
    /// Each lane's block must be readable, and follow the one before it.
    #[inline(always)]
    pub unsafe fn consecutive(blocks: &'a Lanes, len: usize) -> Self {
        Self { rows: blocks, start: 0, len, place: Place::Consecutive }
    }

    #[inline(always)]
    fn words<S: Simd>(self, simd: S, at: usize) -> [S::Int; 4] {
        assert!(at + 16 <= self.len);
        // SAFETY: the bytes lie within the block.
        unsafe { simd.gather_words(self.rows, self.start + at) }
    }

    #[inline(always)]
    fn eight_words<S: Simd>(self, simd: S, at: usize) -> [S::Int; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.words(simd, at), self.words(simd, at + 16));
        [a, b, c, d, e, f, g, h]
    }

    #[inline(always)]
    fn half<S: Simd>(self, simd: S, at: usize) -> S::Float {
        assert!(at + 2 <= self.len);
        // SAFETY: the bytes lie within the block.
        unsafe {
            match self.place {
                Place::Later if at == 0 && self.len >= 16 => simd.gather_inner_f16(self.rows, self.start),
                Place::Consecutive if at == 0 && self.len % 16 == 2 => simd.gather_leading_f16(self.rows, self.len),
                _ => simd.gather_f16(self.rows, self.start + at),
            }
        }
    }

    /// 32 codes from 16 bytes: the low nibbles, then the high ones.
    #[inline(always)]
    fn nibbles<S: Simd>(self, simd: S, at: usize) -> [S::Int; 8] {
        let words = self.words(simd, at);
        let mut quads = [words[0]; 8];
        for (i, quad) in quads.iter_mut().enumerate() {
            *quad = byte_field(simd, words[i % 4], i / 4 * 4, 4, 0);
        }
        quads
    }
}

/// Keeps `bits` bits of every byte, and moves them from bit `from` to bit `to`.
#[inline(always)]
fn byte_field<S: Simd>(simd: S, word: S::Int, from: usize, bits: usize, to: usize) -> S::Int {
    let moved = if from >= to { simd.shift_right(word, from - to) } else { simd.shift_left(word, to - from) };
    simd.and(moved, simd.int((((1 << bits) - 1) << to) * 0x0101_0101))
}

/// The number in `bits` bits of a word, from bit `from` on.
#[inline(always)]
fn number<S: Simd>(simd: S, word: S::Int, from: usize, bits: usize) -> S::Float {
    simd.convert(simd.and(simd.shift_right(word, from), simd.int((1 << bits) - 1)))
}

/// `unit * (count - 32)`, the form of most signed group scales.
#[inline(always)]
fn from_minus_32<S: Simd>(simd: S, unit: S::Float, count: S::Float) -> S::Float {
    simd.mul_add(unit, count, simd.mul(unit, simd.float(-32.0)))
}

/// The units of a K-quant's scales and offsets, from the word that holds those of its scales and minimums.
#[inline(always)]
fn units_of<S: Simd>(simd: S, word: S::Int) -> [S::Float; 2] {
    let [scale_unit, min_unit] = simd.split_f16(word);
    [scale_unit, simd.mul(min_unit, simd.float(-1.0))]
}

/// `scale * (code - zero)`
#[inline(always)]
fn centred<S: Simd>(simd: S, scale: S::Float, zero: f32) -> Affine<S> {
    Affine { scale, offset: simd.mul(scale, simd.float(-zero)) }
}

/// The group `scale * byte`, for signed bytes.
#[inline(always)]
fn signed<S: Simd>(simd: S, mut quads: [S::Int; 8], scale: S::Float) -> Group<S> {
    for quad in &mut quads {
        *quad = simd.signed_codes(*quad);
    }
    Group { quads, halves: [centred(simd, scale, if S::UNSIGNED_CODES { 128.0 } else { 0.0 }); 2] }
}

#[inline(always)]
fn looked_up<S: Simd>(simd: S, table: &[i8; 16], mut quads: [S::Int; 8]) -> [S::Int; 8] {
    for quad in &mut quads {
        *quad = simd.look_up(table, *quad);
    }
    quads
}

/// The codes of Q5_0 and Q5_1, whose fifth bits are in one word.
#[inline(always)]
fn five_bit_codes<S: Simd>(simd: S, mut quads: [S::Int; 8], fifth_bits: S::Int) -> [S::Int; 8] {
    for (i, quad) in quads.iter_mut().enumerate() {
        let four = simd.and(simd.shift_right(fifth_bits, 4 * i), simd.int(15));
        // Four copies, 7 bits apart, bring bit `n` to bit 4 of byte `n`.
        let spread = simd.mul_int(four, simd.int(0x0204_0810));
        *quad = simd.or(*quad, byte_field(simd, spread, 4, 1, 4));
    }
    quads
}

/// The codes in one plane of 32 bytes.
#[inline(always)]
fn plane<S: Simd>(simd: S, mut words: [S::Int; 8], plane: usize, bits: usize) -> [S::Int; 8] {
    for word in &mut words {
        *word = byte_field(simd, *word, plane * bits, bits, 0);
    }
    words
}

/// Puts one plane of `high` on top of codes of `low_bits` bits.
#[inline(always)]
fn topped<S: Simd>(
    simd: S,
    mut quads: [S::Int; 8],
    low_bits: usize,
    high: &[S::Int; 8],
    plane: usize,
    bits: usize,
) -> [S::Int; 8] {
    for (quad, high) in quads.iter_mut().zip(high) {
        *quad = simd.or(*quad, byte_field(simd, *high, plane * bits, bits, low_bits));
    }
    quads
}

/// Q4_K, and with `FIFTH` Q5_K.
#[inline(always)]
fn scaled_nibbles<S: Simd, C: Codes, const FIFTH: bool>(simd: S, block: Block<'_>, sink: &mut impl Sink<S>) {
    let [units, scales, mins, nibbles] = block.words(simd, 0);
    let [scale_unit, offset_unit] = units_of(simd, units);
    let first_four = [byte_field(simd, scales, 0, 6, 0), byte_field(simd, mins, 0, 6, 0)];
    let last_four = [
        simd.or(byte_field(simd, nibbles, 0, 4, 0), byte_field(simd, scales, 6, 2, 4)),
        simd.or(byte_field(simd, nibbles, 4, 4, 0), byte_field(simd, mins, 6, 2, 4)),
    ];
    let fifth_bits = block.eight_words(simd, 16);
    let [mut scales, mut mins] = first_four;
    for run in 0..4 {
        if run == 2 {
            [scales, mins] = last_four;
        }
        let words = block.eight_words(simd, if FIFTH { 48 } else { 16 } + 32 * run);
        unrolled!(for upper in [0, 1] {
            let mut quads = plane(simd, words, upper, 4);
            if FIFTH {
                for (quad, bits) in quads.iter_mut().zip(fifth_bits) {
                    *quad = simd.or(*quad, byte_field(simd, simd.shift_right(bits, 2 * run), upper, 1, 4));
                }
            }
            let scale = simd.mul(scale_unit, number(simd, scales, 8 * upper, 8));
            let offset = simd.mul(offset_unit, number(simd, mins, 8 * upper, 8));
            sink.take::<C>(simd, &Group { quads, halves: [Affine { scale, offset }; 2] });
        });
        (scales, mins) = (simd.shift_right(scales, 16), simd.shift_right(mins, 16));
    }
}

macro_rules! formats {
    ($($name:ident: $codes:ident, |$simd:ident, $block:ident, $sink:ident| $body:block)+) => {
        $(
            #[allow(non_camel_case_types)]
            pub struct $name;

            impl Format for $name {
                const DTYPE: DType = DType::$name;
                type Codes = $codes;

                #[inline(always)]
                fn unpack<S: Simd>($simd: S, $block: Block<'_>, $sink: &mut impl Sink<S>) $body
            }
        )+
    };
}

formats! {
    Q4_0: Centred, |simd, block, sink| {
        let affine = centred(simd, block.half(simd, 0), 8.0);
        sink.take::<Centred>(simd, &Group { quads: block.nibbles(simd, 2), halves: [affine; 2] });
    }

    Q4_1: FourBit, |simd, block, sink| {
        let [scale, offset] = simd.split_f16(block.words(simd, 0)[0]);
        let affine = Affine { scale, offset };
        sink.take::<FourBit>(simd, &Group { quads: block.nibbles(simd, 4), halves: [affine; 2] });
    }

    Q5_0: FiveBit, |simd, block, sink| {
        let affine = centred(simd, block.half(simd, 0), 16.0);
        let quads = five_bit_codes(simd, block.nibbles(simd, 6), block.words(simd, 2)[0]);
        sink.take::<FiveBit>(simd, &Group { quads, halves: [affine; 2] });
    }

    Q5_1: FiveBit, |simd, block, sink| {
        let [scale, offset] = simd.split_f16(block.words(simd, 0)[0]);
        let affine = Affine { scale, offset };
        let quads = five_bit_codes(simd, block.nibbles(simd, 8), block.words(simd, 0)[1]);
        sink.take::<FiveBit>(simd, &Group { quads, halves: [affine; 2] });
    }

    Q8_0: Signed, |simd, block, sink| {
        sink.take::<Signed>(simd, &signed(simd, block.eight_words(simd, 2), block.half(simd, 0)));
    }

    MXFP4: FiveBit, |simd, block, sink| {
        const FROM_ZERO: [i8; 16] = {
            let (mut table, mut code) = (FP4_DOUBLED, 0);
            while code < 16 {
                table[code] += 12;
                code += 1;
            }
            table
        };
        let power = simd.shift_left(simd.and(block.words(simd, 0)[0], simd.int(255)), 23);
        let affine = centred(simd, simd.mul(simd.reinterpret(power), simd.float(0.5)), 12.0);
        let quads = looked_up(simd, &FROM_ZERO, block.nibbles(simd, 1));
        sink.take::<FiveBit>(simd, &Group { quads, halves: [affine; 2] });
    }

    IQ4_NL: Signed, |simd, block, sink| {
        let quads = looked_up(simd, &IQ4_VALUES, block.nibbles(simd, 2));
        sink.take::<Signed>(simd, &signed(simd, quads, block.half(simd, 0)));
    }

    IQ4_XS: Signed, |simd, block, sink| {
        let [first, mut low, _, _] = block.words(simd, 0);
        let [unit, _] = simd.split_f16(first);
        let mut high = simd.shift_right(first, 12);
        for group in 0..8 {
            let count = simd.convert(simd.or(simd.and(low, simd.int(15)), simd.and(high, simd.int(48))));
            let quads = looked_up(simd, &IQ4_VALUES, block.nibbles(simd, 8 + 16 * group));
            sink.take::<Signed>(simd, &signed(simd, quads, from_minus_32(simd, unit, count)));
            (low, high) = (simd.shift_right(low, 4), simd.shift_right(high, 2));
        }
    }

    Q2_K: Split, |simd, block, sink| {
        let [scale_unit, offset_unit] = units_of(simd, block.words(simd, 68)[3]);
        let counts = block.words(simd, 0);
        for run in 0..2 {
            let words = block.eight_words(simd, 16 + 32 * run);
            unrolled!(for part in [0, 1, 2, 3] {
                let mut halves = [Affine { scale: scale_unit, offset: offset_unit }; 2];
                for (half, affine) in halves.iter_mut().enumerate() {
                    let (word, from) = (counts[2 * run + part / 2], part % 2 * 16 + 8 * half);
                    affine.scale = simd.mul(scale_unit, number(simd, word, from, 4));
                    affine.offset = simd.mul(offset_unit, number(simd, word, from + 4, 4));
                }
                sink.take::<Split>(simd, &Group { quads: plane(simd, words, part, 2), halves });
            });
        }
    }

    Q3_K: Split, |simd, block, sink| {
        let unit = block.half(simd, 108);
        let [_, mut first, mut second, mut high] = block.words(simd, 92);
        let mut third_bits = block.eight_words(simd, 0);
        for run in 0..2 {
            let words = block.eight_words(simd, 32 + 32 * run);
            let counts = [
                simd.or(byte_field(simd, first, 0, 4, 0), byte_field(simd, high, 0, 2, 4)),
                simd.or(byte_field(simd, second, 0, 4, 0), byte_field(simd, high, 2, 2, 4)),
            ];
            unrolled!(for part in [0, 1, 2, 3] {
                let mut halves = [centred(simd, unit, 4.0); 2];
                for (half, affine) in halves.iter_mut().enumerate() {
                    let count = number(simd, counts[part / 2], part % 2 * 16 + 8 * half, 8);
                    *affine = centred(simd, from_minus_32(simd, unit, count), 4.0);
                }
                let quads = topped(simd, plane(simd, words, part, 2), 2, &third_bits, part, 1);
                sink.take::<Split>(simd, &Group { quads, halves });
            });
            for word in [&mut first, &mut second, &mut high] {
                *word = simd.shift_right(*word, 4);
            }
            for word in &mut third_bits {
                *word = simd.shift_right(*word, 4);
            }
        }
    }

    Q4_K: FourBit, |simd, block, sink| {
        scaled_nibbles::<S, FourBit, false>(simd, block, sink);
    }

    Q5_K: FiveBit, |simd, block, sink| {
        scaled_nibbles::<S, FiveBit, true>(simd, block, sink);
    }

    Q6_K: Split, |simd, block, sink| {
        // A signed byte moved to the top of its word is 2^24 times itself.
        let unit = simd.mul(block.half(simd, 208), simd.float(1.0 / (1 << 24) as f32));
        let counts = block.words(simd, 192);
        for run in 0..2 {
            let low = [block.eight_words(simd, 64 * run), block.eight_words(simd, 64 * run + 32)];
            let high = block.eight_words(simd, 128 + 32 * run);
            unrolled!(for part in [0, 1, 2, 3] {
                let mut halves = [centred(simd, unit, 32.0); 2];
                for (half, affine) in halves.iter_mut().enumerate() {
                    let on_top = simd.shift_left(counts[2 * run + part / 2], 24 - part % 2 * 16 - 8 * half);
                    let count = simd.convert(simd.and(on_top, simd.int(0xff00_0000)));
                    *affine = centred(simd, simd.mul(unit, count), 32.0);
                }
                let quads = topped(simd, plane(simd, low[part % 2], part / 2, 4), 4, &high, part, 2);
                sink.take::<Split>(simd, &Group { quads, halves });
            });
        }
    }
}
