//! Saving, restoring, copying and shifting the caches that are on the device.

use super::layout::DeviceCache;
use super::{Accelerator, Workplace};
use crate::Pos;
use crate::exec::Reg;
use crate::exec::rope::Rotary;
use crate::model::Spec;
use hearth_base::Result;
use hearth_cpu::RopePairs;
use hearth_gpu::{CacheRows, Rotation, Span};

/// Cells cross to and from the host about this many bytes at a time.
const TRANSFER_BYTES: usize = 4 << 20;

impl DeviceCache {
    fn row_bytes(&self) -> usize {
        self.keys.row_bytes() + self.values.row_bytes()
    }

    /// The copies that bring `cells` to or from a staging area with all their keys, then all their values: a span of
    /// the cache and its offset in the area. Neighbouring cells make one copy.
    fn copies<'a, T>(&self, items: &'a [T], cell: fn(&T) -> usize) -> impl Iterator<Item = (Span, usize)> + use<'a, T> {
        let runs = move || items.chunk_by(move |a, b| cell(a) + 1 == cell(b));
        let spans = [self.keys, self.values].into_iter().flat_map(move |matrix| {
            runs().map(move |run| matrix.span.part(cell(&run[0]) * matrix.row_bytes(), run.len() * matrix.row_bytes()))
        });
        spans.scan(0, |offset, span| Some((span, std::mem::replace(offset, *offset + span.bytes()))))
    }
}

impl Accelerator {
    pub(in crate::exec) fn holds_cache(&self, cache: usize) -> bool {
        self.workplace.caches[cache].is_some()
    }

    /// The workplace, for work that comes once, and one of its caches.
    fn with_cache(&mut self, cache: usize) -> (&mut Workplace, DeviceCache) {
        self.workplace.link.queue.expect_repeats(false);
        let cache = self.workplace.caches[cache].expect("the caller asked whether the cache is here");
        (&mut self.workplace, cache)
    }

    /// Rows are in the same form as the CPU's, so a state saved on either side loads on the other.
    pub(in crate::exec) fn read_cells(&mut self, cache: usize, cells: &[usize], rows: &mut [u8]) -> Result<()> {
        let (Workplace { link, .. }, cache) = self.with_cache(cache);
        let (row_bytes, key_bytes) = (cache.row_bytes(), cache.keys.row_bytes());
        let at_once = TRANSFER_BYTES.div_ceil(row_bytes);
        for (cells, rows) in cells.chunks(at_once).zip(rows.chunks_mut(at_once * row_bytes)) {
            link.queue.grow(link.to_host, rows.len())?;
            cache.copies(cells, |&cell| cell).for_each(|(span, offset)| link.queue.fetch(span, link.to_host, offset));
            let (keys, values) = link.queue.host::<u8>(link.to_host)?.split_at(cells.len() * key_bytes);
            let halves = keys.chunks(key_bytes).zip(values.chunks(row_bytes - key_bytes));
            for (row, (key, value)) in rows.chunks_mut(row_bytes).zip(halves) {
                row[..key_bytes].copy_from_slice(key);
                row[key_bytes..].copy_from_slice(value);
            }
        }
        Ok(())
    }

    /// Fills each `(row, cell)`.
    pub(in crate::exec) fn write_cells(&mut self, cache: usize, moves: &[(usize, usize)], rows: &[u8]) -> Result<()> {
        let (Workplace { link, .. }, cache) = self.with_cache(cache);
        let (row_bytes, key_bytes) = (cache.row_bytes(), cache.keys.row_bytes());
        for moves in moves.chunks(TRANSFER_BYTES.div_ceil(row_bytes)) {
            link.queue.grow(link.to_device, moves.len() * row_bytes)?;
            let (keys, values) = link.queue.host::<u8>(link.to_device)?.split_at_mut(moves.len() * key_bytes);
            let halves = keys.chunks_mut(key_bytes).zip(values.chunks_mut(row_bytes - key_bytes));
            for (&(row, _), (key, value)) in moves.iter().zip(halves) {
                let row = &rows[row * row_bytes..][..row_bytes];
                key.copy_from_slice(&row[..key_bytes]);
                value.copy_from_slice(&row[key_bytes..]);
            }
            cache
                .copies(moves, |&(_, cell)| cell)
                .for_each(|(span, offset)| link.queue.send(link.to_device, offset, span));
        }
        link.queue.finish()
    }

    /// Copies `(from, to)` cells in every cache here.
    pub(in crate::exec) fn copy_cells(&mut self, moves: &[(usize, usize)]) -> Result<()> {
        let Workplace { link, caches, step_tokens, .. } = &mut self.workplace;
        link.queue.expect_repeats(false);
        for moves in moves.chunks(*step_tokens) {
            let (from, to) = link.tables.send(&mut link.queue, |packer| {
                (packer.indices(moves.iter().map(|step| step.0)), packer.indices(moves.iter().map(|step| step.1)))
            })?;
            for matrix in caches.iter().flatten().flat_map(|cache| [cache.keys, cache.values]) {
                link.queue.place_rows(matrix.span, Some(from), to, moves.len(), matrix.row_bytes(), matrix.span);
            }
        }
        link.queue.finish()
    }

    /// Turns the keys of cells that have moved by the given distances.
    pub(in crate::exec) fn shift_keys(
        &mut self,
        spec: &Spec,
        rotaries: &[Rotary],
        shifts: &[(usize, Pos)],
    ) -> Result<()> {
        let Workplace { link, caches, scratch, step_tokens, .. } = &mut self.workplace;
        let keys = scratch.registers[Reg::Key as usize];
        link.queue.expect_repeats(false);
        for (index, (rope, rotary)) in spec.ropes.iter().zip(rotaries).enumerate() {
            let (pairs, halves) = (rope.dims / 2, rope.pairs == RopePairs::Halves);
            for shifts in shifts.chunks(*step_tokens) {
                let (cells, angles) = link.tables.send(&mut link.queue, |packer| {
                    let cells = packer.indices(shifts.iter().map(|shift| shift.0));
                    let (angles, room) = packer.room(shifts.len() * pairs);
                    room.chunks_mut(pairs).zip(shifts).for_each(|(table, shift)| rotary.turn(shift.1, 1.0, table));
                    (cells, angles)
                })?;
                let turned = caches.iter().zip(&spec.caches).filter(|(_, of)| of.rope == Some(index));
                for cache in turned.filter_map(|(cache, _)| *cache) {
                    let (queue, count, shape) = (&mut link.queue, shifts.len(), cache.shape);
                    let rotation = Rotation { angles, head_size: shape.key_dim, pairs, halves };
                    queue.gather_rows(cache.keys, cells, count, keys);
                    queue.hadamard(keys, count * cache.keys.cols, shape.key_rotation());
                    queue.rotate(rotation, count, (keys, shape.kv_heads), None);
                    queue.hadamard(keys, count * cache.keys.cols, shape.key_rotation());
                    queue.store_rows(CacheRows { cache: cache.keys, new: keys }, None, cells, count);
                }
            }
        }
        link.queue.finish()
    }

    pub(in crate::exec) fn wipe(&mut self) -> Result<()> {
        let Workplace { link, cache_buffer, .. } = &mut self.workplace;
        cache_buffer.iter().for_each(|buffer| link.queue.zero(buffer.span()));
        link.queue.finish()
    }
}
