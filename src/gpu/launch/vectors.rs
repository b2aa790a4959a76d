//! Steps on activations alone.

use super::args::{self, Kernel, at};
use super::{blocks, codes};
use crate::{Queue, Span};

/// RMS or layer normalisation over rows of `width` values: whole tokens, or their heads.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub width: usize,
    pub weight: Option<Span>,
    pub bias: Option<Span>,
    /// Whether the mean is taken away first, as in LayerNorm.
    pub centre: bool,
    pub epsilon: f32,
}

/// Rotary positions for the first `2 * pairs` values of each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    /// A cosine and a sine for each token and pair.
    pub angles: Span,
    pub head_size: usize,
    pub pairs: usize,
    /// Whether a pair's values are `pairs` apart rather than adjacent.
    pub halves: bool,
}

/// Which rows [`Queue::copy_rows`] takes, and where to. Lists of rows are `u32`.
#[derive(Clone, Copy, Debug)]
pub enum RowCopy {
    /// The start of every run of this many values.
    Strided(usize),
    From(Span),
    /// Adds each row, times its factor, to a different row of the output.
    AddTo {
        targets: Span,
        factors: Span,
    },
}

impl Queue {
    /// Normalises `rows` rows, in place if need be, and also rounds them into `rounded` if that is given.
    pub fn normalize(&mut self, norm: Norm, input: Span, rows: usize, out: Span, rounded: Option<Span>) {
        assert!(norm.width.is_multiple_of(if rounded.is_some() { 32 } else { 8 }));
        let count = norm.width * rows;
        let args = args::NormalizeArgs {
            input: at(input, count),
            weight: at(norm.weight, norm.width),
            bias: at(norm.bias, norm.width),
            out: at(out, count),
            codes: codes(rounded, count),
            width: norm.width as u32,
            centre: norm.centre.into(),
            epsilon: norm.epsilon,
        };
        self.launch(Kernel::Normalize, [rows, 1, 1], args);
    }

    /// Rounds `count` values to 8 bits, for a product with quantized weights.
    pub fn quantize(&mut self, input: Span, count: usize, rounded: Span) {
        let pieces = count / 8;
        let args =
            args::QuantizeArgs { input: at(input, count), codes: codes(Some(rounded), count), pieces: pieces as u32 };
        self.launch(Kernel::Quantize, [blocks(pieces), 1, 1], args);
    }

    /// `out += factor * addend`, for `count` values.
    pub fn add(&mut self, out: Span, addend: Span, count: usize, factor: f32) {
        let how =
            args::CombineArgs { addend: at(addend, count), addend_scale: factor, scale: 1.0, ..Default::default() };
        self.combine(out, count, 1, how);
    }

    /// `row = factor * row + offset` for each token's row.
    pub fn affine(&mut self, rows: Span, width: usize, tokens: usize, factor: f32, offset: Option<Span>) {
        let how =
            args::CombineArgs { addend: at(offset, width), addend_scale: 1.0, scale: factor, ..Default::default() };
        self.combine(rows, width, tokens, how);
    }

    /// Squeezes values smoothly into `(-cap, cap)`.
    pub fn soft_cap(&mut self, values: Span, count: usize, cap: f32) {
        self.combine(values, count, 1, args::CombineArgs { scale: 1.0, cap, ..Default::default() });
    }

    fn combine(&mut self, values: Span, width: usize, tokens: usize, how: args::CombineArgs) {
        let args = args::CombineArgs { values: at(values, width * tokens), width: width as u32, ..how };
        self.launch(Kernel::Combine, [blocks(width), tokens, 1], args);
    }

    /// Multiplies each `run` of `count` values by the sigmoid of its gate.
    pub fn sigmoid_gate(&mut self, values: Span, count: usize, gates: Span, run: usize) {
        let (values, gates) = (at(values, count), at(gates, count.div_ceil(run)));
        let args = args::SigmoidGateArgs { values, gates, count: count as u32, run: run as u32 };
        self.launch(Kernel::SigmoidGate, [blocks(count), 1, 1], args);
    }

    /// Takes `rows` rows of `width` values from `input` to `out`, which must not overlap.
    pub fn copy_rows(&mut self, input: Span, out: Span, rows: usize, width: usize, how: RowCopy) {
        let (stride, sources, targets, factors) = match how {
            RowCopy::Strided(stride) => (stride, None, None, None),
            RowCopy::From(sources) => (width, Some(sources), None, None),
            RowCopy::AddTo { targets, factors } => (width, None, Some(targets), Some(factors)),
        };
        let args = args::CopyRowsArgs {
            input: at(input, (rows * stride + width).saturating_sub(stride)),
            sources: at(sources, rows),
            targets: at(targets, rows),
            factors: at(factors, rows),
            out: at(out, rows * width),
            rows: rows as u32,
            width: width as u32,
            stride: stride as u32,
        };
        self.launch(Kernel::CopyRows, [blocks(rows * width), 1, 1], args);
    }

    /// Rotates one or two tensors in place. Each is given with its number of heads.
    pub fn rotate(&mut self, rotation: Rotation, tokens: usize, first: (Span, usize), second: Option<(Span, usize)>) {
        assert!(2 * rotation.pairs <= rotation.head_size);
        let second_heads = second.map_or(0, |(_, heads)| heads);
        let args = args::RotateArgs {
            first: at(first.0, tokens * first.1 * rotation.head_size),
            second: at(second.map(|(span, _)| span), tokens * second_heads * rotation.head_size),
            angles: at(rotation.angles, tokens * rotation.pairs * 2),
            first_heads: first.1 as u32,
            second_heads: second_heads as u32,
            head_size: rotation.head_size as u32,
            pairs: rotation.pairs as u32,
            halves: rotation.halves.into(),
        };
        self.launch(Kernel::Rotate, [blocks((first.1 + second_heads) * rotation.pairs), tokens, 1], args);
    }
}
