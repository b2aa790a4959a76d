//! Cold neurons. The rows that a step needs are put where the file has them in a stand-in for each matrix, so the
//! ordinary kernel runs on it and gives the same bits.

use super::Source;
use super::slots::Slots;
use crate::model::spec::{Ffn, SparseFfn};
use crate::model::{Files, Spec, Weight, WeightId};
use hearth_base::Result;
use hearth_base::quant::{DType, Matrix};
use hearth_base::sys::Buffer;
use hearth_base::sys::disk::{DiskFile, MAX_SECTOR, Read};
use hearth_base::sys::parts::Chunks;
use hearth_base::sys::pool::Team;
use std::collections::HashMap;
use std::ops::Range;

const HALF_LIFE: usize = 256;
/// A gap up to this long is read through, which takes a solid-state disk less time than another request.
const BRIDGED_GAP: usize = 6 << 10;
const LONGEST_READ: usize = 256 << 10;
/// The first matrix is read for every selected neuron and the others only where it fires, so it gets more slots.
const FIRST_PRIORITY: f64 = 1.7;

/// An FFN's matrices in the order of their use: the one that decides whether a neuron fires, `up` if that was a
/// gate, and `down_t`.
pub fn matrices(ffn: &SparseFfn) -> [Option<&Weight>; 3] {
    [Some(ffn.gate.as_ref().unwrap_or(&ffn.up)), ffn.gate.as_ref().map(|_| &ffn.up), Some(&ffn.down_t)]
}

/// The cached rows of one matrix.
struct Shelf {
    file: usize,
    /// Where the matrix starts in the file.
    offset: usize,
    dtype: DType,
    cols: usize,
    slots: Slots,
    rows: Buffer<u8>,
}

impl Shelf {
    fn row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.cols)
    }

    fn bytes(&self) -> usize {
        self.slots.units() * self.row_bytes()
    }

    /// Where the matrix starts in its stand-in, which has the file's alignment.
    fn skew(&self) -> usize {
        self.offset % MAX_SECTOR
    }

    fn matrix<'a>(&self, rows: usize, data: &'a [u8]) -> Matrix<'a> {
        Matrix { dtype: self.dtype, rows, cols: self.cols, data: &data[..rows * self.row_bytes()] }
    }
}

/// The stand-in for one of the three matrices, which all layers share.
#[derive(Default)]
struct Bench {
    bytes: Buffer<u8>,
    /// The neurons wanted in this step, ascending: those in the cache with their slots, and the others.
    hits: Vec<u32>,
    slots: Vec<u32>,
    misses: Vec<u32>,
    /// The stretches of the file that hold the misses.
    stretches: Vec<Range<usize>>,
}

pub struct NeuronCache {
    /// By the layer's number and by the id of its `up` matrix.
    layers: Vec<[Option<Shelf>; 3]>,
    layer_of: HashMap<WeightId, usize>,
    benches: [Bench; 3],
}

impl NeuronCache {
    pub(super) fn new(spec: &Spec, files: &Files) -> Result<Self> {
        let mut cache = Self { layers: Vec::new(), layer_of: HashMap::new(), benches: Default::default() };
        for layer in &spec.layers {
            let mut shelves = [None, None, None];
            if let Ffn::Sparse(ffn) = &layer.ffn.body {
                cache.layer_of.insert(ffn.up.id, cache.layers.len());
                for ((weight, shelf), bench) in matrices(ffn).into_iter().zip(&mut shelves).zip(&mut cache.benches) {
                    let Some(weight) = weight else { continue };
                    let ((file, offset), slots) = (files.locate(weight)?, Slots::new(weight.rows, HALF_LIFE)?);
                    *shelf = Some(Shelf {
                        file,
                        offset,
                        dtype: weight.dtype,
                        cols: weight.cols,
                        slots,
                        rows: Buffer::default(),
                    });
                    bench.bytes.reserve(weight.bytes() + 2 * MAX_SECTOR)?;
                    bench.stretches.try_reserve(weight.rows)?;
                    [&mut bench.hits, &mut bench.slots, &mut bench.misses]
                        .into_iter()
                        .try_for_each(|list| list.try_reserve(weight.rows))?;
                }
            }
            cache.layers.push(shelves);
        }
        cache.benches.iter().for_each(|bench| bench.bytes.prefer_huge_pages());
        Ok(cache)
    }

    pub(super) fn cold_bytes(&self) -> u64 {
        self.layers.iter().flatten().flatten().map(|shelf| shelf.bytes() as u64).sum()
    }

    pub(super) fn working_bytes(&self) -> u64 {
        self.benches.iter().map(|bench| bench.bytes.len() as u64).sum()
    }

    /// Makes room for `share` of the cold bytes.
    pub(super) fn resize(&mut self, share: f64) -> Result<()> {
        for shelves in &mut self.layers {
            let bytes = |shelves: &[Option<Shelf>]| shelves.iter().flatten().map(Shelf::bytes).sum::<usize>() as f64;
            let (first, rest) = (bytes(&shelves[..1]), bytes(&shelves[1..]));
            let first_share = (FIRST_PRIORITY * share * (first + rest) / (FIRST_PRIORITY * first + rest)).min(1.0);
            let rest_share = (share * (first + rest) - first_share * first) / rest;
            for (shelf, share) in shelves.iter_mut().zip([first_share, rest_share, rest_share]) {
                let Some(shelf) = shelf else { continue };
                let capacity = (share.min(1.0) * shelf.slots.units() as f64) as usize;
                if capacity != shelf.slots.capacity() {
                    // In this order, no slot is ever without its row.
                    shelf.slots.resize(capacity.min(shelf.slots.capacity()))?;
                    shelf.rows.resize(capacity * shelf.row_bytes())?;
                    shelf.slots.resize(capacity)?;
                }
            }
        }
        Ok(())
    }

    /// Starts from a profile of each layer's neurons.
    pub fn expect(&mut self, heat: &[Vec<f32>]) {
        for (shelves, heat) in self.layers.iter_mut().zip(heat) {
            shelves.iter_mut().flatten().for_each(|shelf| shelf.slots.expect(heat));
        }
    }

    /// The FFN's matrices, in the order of [`matrices`].
    pub fn roles(&mut self, ffn: &SparseFfn) -> [Option<Role<'_>>; 3] {
        let mut pairs = self.layers[self.layer_of[&ffn.up.id]].iter_mut().zip(&mut self.benches);
        std::array::from_fn(|_| pairs.next().and_then(|(shelf, bench)| Some(Role { shelf: shelf.as_mut()?, bench })))
    }
}

/// One matrix during one step: say what is wanted, bring the misses and the hits, use it, and keep the misses.
pub struct Role<'a> {
    shelf: &'a mut Shelf,
    bench: &'a mut Bench,
}

/// The wanted rows that a matrix has in RAM.
pub struct Cached<'a> {
    pub matrix: Matrix<'a>,
    /// The neurons, and their rows in `matrix`.
    pub neurons: &'a [u32],
    pub rows: &'a [u32],
}

impl Role<'_> {
    /// `neurons` ascend, each with the number of the step's `tokens` that use it.
    pub fn want(&mut self, neurons: impl Iterator<Item = (usize, usize)>, tokens: usize) {
        let Bench { hits, slots, misses, .. } = self.bench;
        [&mut *hits, slots, misses].into_iter().for_each(Vec::clear);
        self.shelf.slots.pass_time(tokens);
        for (neuron, uses) in neurons {
            self.shelf.slots.count(neuron, uses as f32);
            match self.shelf.slots.slot(neuron) {
                Some(slot) => {
                    hits.push(neuron as u32);
                    slots.push(slot as u32);
                }
                None => misses.push(neuron as u32),
            }
        }
    }

    pub fn misses(&self) -> &[u32] {
        &self.bench.misses
    }

    /// Reads the misses of `roles` while `work` runs, which is shown what the first of them has cached.
    pub fn bring_misses(
        source: &mut Source,
        roles: &mut [Option<Self>],
        work: impl FnOnce(Cached<'_>) -> Result<()>,
    ) -> Result<()> {
        for role in roles.iter_mut().flatten() {
            source.bytes_read += role.plan_reads(&source.files[role.shelf.file]);
        }
        let mut parts = roles.iter_mut().flatten().map(|role| {
            let (shelf, Bench { bytes, hits, slots, stretches, .. }) = (&*role.shelf, &mut *role.bench);
            let cached =
                Cached { matrix: shelf.matrix(shelf.slots.capacity(), &shelf.rows), neurons: hits, rows: slots };
            (cached, reads(&source.files[shelf.file], shelf.offset - shelf.skew(), bytes, stretches))
        });
        let Some((cached, first)) = parts.next() else { return Ok(()) };
        source.disk.read_while(first.chain(parts.flat_map(|(_, reads)| reads)), || work(cached))
    }

    /// Returns the number of bytes to read.
    fn plan_reads(&mut self, file: &DiskFile) -> u64 {
        let (len, stretches) = (self.shelf.row_bytes(), &mut self.bench.stretches);
        stretches.clear();
        for &neuron in &self.bench.misses {
            let start = self.shelf.offset + neuron as usize * len;
            match stretches.last_mut() {
                Some(last) if start <= last.end + BRIDGED_GAP && last.len() < LONGEST_READ => last.end = start + len,
                _ => stretches.push(start..start + len),
            }
        }
        stretches.iter().map(|stretch| file.cover(stretch).len() as u64).sum()
    }

    /// Copies the cached rows into the stand-in.
    pub fn bring_hits(&mut self, team: &Team<'_>) {
        const TASK_ROWS: usize = 512;
        let (shelf, Bench { bytes, hits, slots, .. }) = (&*self.shelf, &mut *self.bench);
        let (len, cached) = (shelf.row_bytes(), &shelf.rows[..]);
        team.each(Chunks::new(&mut bytes[shelf.skew()..][..shelf.bytes()], TASK_ROWS * len), |task, rows, _| {
            let [from, to] =
                [task, task + 1].map(|task| hits.partition_point(|&neuron| (neuron as usize) < task * TASK_ROWS));
            for (&neuron, &slot) in hits[from..to].iter().zip(&slots[from..to]) {
                rows[neuron as usize % TASK_ROWS * len..][..len].copy_from_slice(&cached[slot as usize * len..][..len]);
            }
        });
    }

    /// The stand-in. Only the rows that were brought mean anything.
    pub fn matrix(&self) -> Matrix<'_> {
        self.shelf.matrix(self.shelf.slots.units(), &self.bench.bytes[self.shelf.skew()..])
    }

    /// Caches those of the misses that are used more than what they replace.
    pub fn keep_misses(&mut self) {
        let (len, skew) = (self.shelf.row_bytes(), self.shelf.skew());
        for &neuron in &self.bench.misses {
            if let Some(slot) = self.shelf.slots.admit(neuron as usize) {
                self.shelf.rows[slot * len..][..len]
                    .copy_from_slice(&self.bench.bytes[skew + neuron as usize * len..][..len]);
            }
        }
    }
}

/// Reads of ascending `stretches` into `mirror`, whose first byte is the file's at `origin`.
fn reads<'a>(
    file: &'a DiskFile,
    origin: usize,
    mut mirror: &'a mut [u8],
    stretches: &'a [Range<usize>],
) -> impl Iterator<Item = Read<'a>> {
    let mut at = origin;
    stretches.iter().filter_map(move |stretch| {
        // Two stretches can share a sector, which the earlier one reads.
        let cover = file.cover(stretch);
        let offset = cover.start.max(at);
        let into = &mut mirror.split_off_mut(..cover.end - at)?[offset - at..];
        at = cover.end;
        (!into.is_empty()).then(|| Read { file, offset, needed: stretch.end.saturating_sub(offset), into })
    })
}
