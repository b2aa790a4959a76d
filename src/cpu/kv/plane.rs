//! Where the keys or the values of one head lie within a block of cells.
//!
//! Both are stored as the panel that attention multiplies with: keys in strips of sixteen cells,
//! values in strips of sixteen channels. A quantized plane keeps its integers in that order, one
//! byte an element, and after them one scale per group and cell.

use std::ops::Range;

use super::BLOCK;
use super::codec::{Codec, GROUP, SCALE_BYTES};
use crate::simd::float::panel::Elements;
use crate::simd::float::{LANES, Simd, Unit, Vector, vectorized};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Keys,
    Values,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    pub(super) role: Role,
    pub(super) codec: Codec,
    /// Values in a head.
    pub(super) dim: usize,
}

impl Plane {
    pub(super) fn new(role: Role, codec: Codec, dim: usize) -> Self {
        Self { role, codec, dim }
    }

    /// The bytes of one head's row in its GGUF encoding.
    pub(super) fn row_bytes(&self) -> usize {
        self.codec.row_bytes(self.dim)
    }

    /// The channels that are stored: values fill their last strip with zeros.
    pub(crate) fn stored_dim(&self) -> usize {
        match self.role {
            Role::Keys => self.dim,
            Role::Values => self.dim.next_multiple_of(LANES),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        BLOCK * self.codec.row_bytes(self.stored_dim())
    }

    /// How many floats [`Self::decode`] writes to.
    pub(crate) fn decoded_len(&self) -> usize {
        if self.codec.is_quantized() { BLOCK * self.dim } else { 0 }
    }

    /// Where the scale of one group of a cell lies.
    fn scale(&self, cell: usize, group: usize) -> Range<usize> {
        let start = BLOCK * self.codec.payload_bytes(self.dim) + (group * BLOCK + cell) * SCALE_BYTES;
        start..start + SCALE_BYTES
    }

    /// The index of the first element of a cell's run `run` of sixteen, and the step to the next.
    #[inline]
    fn locate(&self, cell: usize, run: usize, elements: usize) -> (usize, usize) {
        match self.role {
            Role::Keys => ((cell / LANES * elements + run * LANES) * LANES + cell % LANES, LANES),
            Role::Values => ((run * BLOCK + cell) * LANES, 1),
        }
    }

    /// Spreads a row in its GGUF encoding over the plane.
    pub(super) fn put(&self, plane: &mut [u8], cell: usize, row: &[u8]) {
        match self.codec {
            Codec::F32 => self.scatter::<4>(plane, cell, 0, row),
            Codec::F16 | Codec::Bf16 => self.scatter::<2>(plane, cell, 0, row),
            Codec::Q8 | Codec::Q4 => {
                for (group, bytes) in row.chunks_exact(self.codec.row_bytes(GROUP)).enumerate() {
                    let (scale, quants) = bytes.split_at(SCALE_BYTES);
                    plane[self.scale(cell, group)].copy_from_slice(scale);
                    self.scatter::<1>(plane, cell, group * quants.len() / LANES, quants);
                }
            }
        }
    }

    /// Collects one group of 32 values, or fewer at the end of a head, in its GGUF encoding.
    pub(super) fn get_group(&self, plane: &[u8], cell: usize, group: usize, bytes: &mut [u8]) {
        match self.codec {
            Codec::F32 => self.gather::<4>(plane, cell, group * GROUP / LANES, bytes),
            Codec::F16 | Codec::Bf16 => self.gather::<2>(plane, cell, group * GROUP / LANES, bytes),
            Codec::Q8 | Codec::Q4 => {
                let (scale, quants) = bytes.split_at_mut(SCALE_BYTES);
                scale.copy_from_slice(&plane[self.scale(cell, group)]);
                self.gather::<1>(plane, cell, group * quants.len() / LANES, quants);
            }
        }
    }

    /// Writes elements of `SIZE` bytes to a cell, from its run `first_run` on.
    fn scatter<const SIZE: usize>(&self, plane: &mut [u8], cell: usize, first_run: usize, bytes: &[u8]) {
        let elements = self.codec.payload_bytes(self.dim) / SIZE;
        let plane = plane.as_chunks_mut::<SIZE>().0;
        // Whole runs have a constant length, which makes their copies straight-line code.
        let (runs, rest) = bytes.as_chunks::<SIZE>().0.as_chunks::<LANES>();
        for (index, run) in runs.iter().enumerate() {
            let (first, _) = self.locate(cell, first_run + index, elements);
            if self.role == Role::Values {
                plane[first..][..LANES].copy_from_slice(run);
            } else {
                let column = &mut plane[first..][..(LANES - 1) * LANES + 1];
                for (i, element) in run.iter().enumerate() {
                    column[i * LANES] = *element;
                }
            }
        }
        let (first, step) = self.locate(cell, first_run + runs.len(), elements);
        for (i, element) in rest.iter().enumerate() {
            plane[first + i * step] = *element;
        }
    }

    /// The reverse of [`Self::scatter`].
    fn gather<const SIZE: usize>(&self, plane: &[u8], cell: usize, first_run: usize, bytes: &mut [u8]) {
        let elements = self.codec.payload_bytes(self.dim) / SIZE;
        let plane = plane.as_chunks::<SIZE>().0;
        for (index, run) in bytes.as_chunks_mut::<SIZE>().0.chunks_mut(LANES).enumerate() {
            let (first, step) = self.locate(cell, first_run + index, elements);
            for (i, element) in run.iter_mut().enumerate() {
                *element = plane[first + i * step];
            }
        }
    }

    /// The plane as a panel. A quantized one is decoded into `decoded`, at least for `cells`,
    /// while `upcoming` is prefetched.
    pub(crate) fn panel<'a>(
        &self,
        unit: Unit,
        plane: &'a [u8],
        cells: Range<usize>,
        decoded: &'a mut [f32],
        upcoming: &[u8],
    ) -> Elements<'a> {
        match self.codec {
            Codec::F32 => Elements::F32(plane),
            Codec::F16 => Elements::F16(plane),
            Codec::Bf16 => Elements::Bf16(plane),
            Codec::Q8 | Codec::Q4 => {
                vectorized!(unit, |simd| self.decode(simd, plane, cells, decoded, upcoming));
                Elements::Native(decoded)
            }
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(&self, simd: S, plane: &[u8], cells: Range<usize>, decoded: &mut [f32], upcoming: &[u8]) {
        let (quants, scales) = plane.split_at(BLOCK * self.codec.payload_bytes(self.dim));
        let quants = quants.as_chunks::<LANES>().0;
        let scales = scales.as_chunks::<{ LANES * SCALE_BYTES }>().0;
        let decoded = decoded.as_chunks_mut::<LANES>().0;
        let groups = self.dim / GROUP;
        let halves = if self.codec == Codec::Q8 { 2 } else { 1 };
        let mut lines = upcoming.chunks(64);
        for strip in cells.start / LANES..cells.end.div_ceil(LANES) {
            for group in 0..groups {
                for line in lines.by_ref().take(4 * halves + 1) {
                    simd.prefetch(line.as_ptr());
                }
                let scales = simd.load_f16(&scales[group * (BLOCK / LANES) + strip]);
                let each_scale = scales.to_array();
                // Where this group's first sixteen vectors lie, before and after decoding, and how
                // far on the second sixteen.
                let (from, to, second) = match self.role {
                    Role::Keys => {
                        let index = (strip * groups + group) * LANES;
                        (index * halves, index * 2, LANES)
                    }
                    Role::Values => {
                        let (index, cell) = (group * BLOCK, strip * LANES);
                        (index * halves + cell, index * 2 + cell, BLOCK)
                    }
                };
                let (lows, highs) = decoded[to..].split_at_mut(second);
                let (lows, highs) = (&mut lows[..LANES], &mut highs[..LANES]);
                let low_quants = &quants[from..][..LANES];
                let high_quants = &quants[from + (halves - 1) * second..][..LANES];
                for i in 0..LANES {
                    let scale = if self.role == Role::Keys { scales } else { simd.splat(each_scale[i]) };
                    let (low, high) = if self.codec == Codec::Q8 {
                        (simd.load_i8(&low_quants[i]), simd.load_i8(&high_quants[i]))
                    } else {
                        let [low, high] = simd.load_nibbles(&low_quants[i]);
                        (low - simd.splat(8.0), high - simd.splat(8.0))
                    };
                    (lows[i], highs[i]) = ((low * scale).to_array(), (high * scale).to_array());
                }
            }
        }
    }
}
