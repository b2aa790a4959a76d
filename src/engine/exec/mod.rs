//! Where the numbers live and who computes them: the operations of the forward pass, and their implementations.

mod cpu;
pub mod gpu;
mod observer;
mod ops;
mod rope;
mod step;

pub use cpu::Cpu;
pub use observer::Observer;
pub use ops::{Columns, Ops, Reg};
pub use rope::RopeOptions;
pub use step::{Run, Step};

use crate::Pos;
use crate::adapter::Adapters;
use crate::model::Spec;
use crate::model::spec::{Cache, Ffn, Layer, Mixer, Region, Widest};
use gpu::Accelerator;
use hearth_base::quant::DType;
use hearth_base::sys::Buffer;
use hearth_base::sys::pool::Pool;
use hearth_base::{During, Result, ensure};
use hearth_cpu::{KvLayer, KvShape};
use rope::Rotary;
use std::sync::{Arc, Mutex};

/// What decoding has cost the CPU. A GPU's share is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub tokens: u64,
    /// FFN neurons whose first product was computed, over all tokens and layers.
    pub neurons_computed: u64,
    /// FFN neurons that a dense pass would have computed.
    pub neurons: u64,
    /// Bytes of weights read.
    pub bytes: u64,
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.neurons_computed += other.neurons_computed;
        self.neurons += other.neurons;
        self.bytes += other.bytes;
    }
}

impl std::fmt::Display for Work {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { tokens, neurons_computed, neurons, bytes } = *self;
        let [computed, all, bytes] = [neurons_computed, neurons, bytes].map(|total| total / tokens.max(1));
        let megabytes = bytes as f64 / 1e6;
        write!(
            out,
            "{tokens} tokens; for each, the CPU computed {computed} of {all} neurons and read {megabytes:.1} MB"
        )
    }
}

/// How much a context remembers, and in which types.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// Cells for the sequences' tokens.
    pub cells: usize,
    /// Cells for an encoded batch.
    pub encoded_cells: usize,
    /// Sequences with a recurrent state.
    pub sequences: usize,
    /// The longest that one sequence can be.
    pub sequence_length: usize,
    /// The most tokens in a step.
    pub step_tokens: usize,
    pub key_type: DType,
    pub value_type: DType,
}

impl Capacity {
    pub fn kv_shape(&self, cache: &Cache) -> KvShape {
        let (cells, key_type, value_type) = match cache.region {
            Region::Sequences => (self.cells, self.key_type, self.value_type),
            Region::Encoded | Region::Scratch => (self.encoded_cells, DType::F32, DType::F32),
        };
        let Cache { kv_heads, key_dim, value_dim, .. } = *cache;
        KvShape { cells, kv_heads, key_dim, value_dim, key_type, value_type }
    }

    /// Bytes of one cell of a cache: its keys, then its values.
    pub fn row_bytes(&self, cache: &Cache) -> usize {
        let shape = self.kv_shape(cache);
        shape.kv_heads * (shape.key_type.row_bytes(shape.key_dim) + shape.value_type.row_bytes(shape.value_dim))
    }

    /// Bytes of all caches and recurrent states.
    pub fn bytes(&self, spec: &Spec) -> u64 {
        let caches = spec.caches.iter().map(|cache| (self.row_bytes(cache), self.kv_shape(cache).cells));
        let states = state_lens(spec).map(|len| (len.saturating_mul(4), self.sequences));
        caches.chain(states).fold(0, |sum, (each, count)| sum.saturating_add(each.saturating_mul(count) as u64))
    }
}

/// An estimate of the memory that a step of `tokens` needs, `outputs` of them with logits.
pub fn scratch_bytes(spec: &Spec, tokens: usize, outputs: usize) -> u64 {
    // A step's activations come to some tens of residual streams, most of them the FFN's.
    4 * (tokens * spec.width * 24 + outputs * spec.vocab_size * 2) as u64
}

/// For each layer, the values in one sequence's recurrent state.
pub fn state_lens(spec: &Spec) -> impl Iterator<Item = usize> {
    spec.layers.iter().map(|layer| if let Mixer::DeltaNet(net) = &layer.mixer.body { net.state_len() } else { 0 })
}

/// One context's threads, scratch space and remembered numbers.
pub struct Executor {
    pool: Pool,
    /// Has every cache, but never touches the memory of those that the GPU keeps.
    host: cpu::Host,
    gpu: Option<Accelerator>,
    rotaries: Vec<Rotary>,
    widest: Widest,
    sequences: usize,
}

impl Executor {
    pub fn new(
        spec: &Spec,
        capacity: &Capacity,
        rope: &RopeOptions,
        pool: Pool,
        gpu: Option<Accelerator>,
    ) -> Result<Self> {
        let cache = |cache: &Cache| {
            let shape = capacity.kv_shape(cache);
            for (dtype, dim) in [(shape.key_type, shape.key_dim), (shape.value_type, shape.value_dim)] {
                ensure!(dim % dtype.block_len() == 0, "a {dtype} cache cannot hold heads of size {dim}");
            }
            KvLayer::new(shape).during(|| format!("cannot create a cache of {} tokens", shape.cells))
        };
        let caches = spec.caches.iter().map(cache).collect::<Result<_>>()?;
        let states = state_lens(spec).map(|len| Buffer::zeroed(len.saturating_mul(capacity.sequences)));
        let rotaries =
            spec.ropes.iter().map(|each| Rotary::new(each, &spec.rope_training, rope, capacity.sequence_length));
        Ok(Self {
            pool,
            gpu,
            host: cpu::Host::new(caches, states.collect::<Result<_>>()?),
            rotaries: rotaries.collect(),
            widest: spec.widest,
            sequences: capacity.sequences,
        })
    }

    /// For a model that exceeds its RAM budget: reads cold weights from disk.
    pub fn join_cold_store(&mut self, model: &crate::Model, spec: &Spec) -> Result<()> {
        let Some(store) = &model.cold else { return Ok(()) };
        self.host.cold = Some(store.lease());
        let neurons = |layer: &Layer| if let Ffn::Sparse(ffn) = &layer.ffn.body { ffn.up.rows } else { 0 };
        if let Some(heat) = crate::profile::load(model.files(), &spec.layers.iter().map(neurons).collect::<Vec<_>>()) {
            store.lock()?.neurons.expect(&heat);
        }
        Ok(())
    }

    /// Takes the memory of a context that has used this much from the RAM budget, if there is one. Caches and scratch
    /// space take memory only as they are written, and until then it can hold weights.
    pub fn claim(&mut self, spec: &Spec, used: &Capacity, outputs: usize) -> Result<()> {
        let Some(lease) = &mut self.host.cold else { return Ok(()) };
        lease.grow_to(used.bytes(spec) + scratch_bytes(spec, used.step_tokens, outputs))
    }

    /// Fills in the step's rotations, once its positions are known.
    pub fn rotate(&self, step: &mut Step) -> Result<()> {
        step.rotations.resize_with(self.rotaries.len(), Default::default);
        self.rotaries
            .iter()
            .zip(&mut step.rotations)
            .try_for_each(|(rotary, table)| rotary.fill(&step.positions, table))
    }

    /// Enters the thread pool for one step, and counts what `pass` does there.
    pub fn run<R>(
        &mut self,
        threads: usize,
        step: &Step,
        adapters: &Adapters,
        pass: impl FnOnce(&mut Cpu<'_>, Option<&mut Accelerator>) -> Result<R>,
    ) -> Result<(R, Work)> {
        self.host.products.reserve(step.tokens(), self.widest.input, self.widest.neurons)?;
        let outcome = self.pool.enter(threads, |team| {
            let mut cpu = Cpu::new(team, &mut self.host, step, adapters);
            Ok((pass(&mut cpu, self.gpu.as_mut())?, cpu.work))
        });
        self.host.products.level();
        outcome
    }

    pub fn set_observer(&mut self, observer: Option<Arc<Mutex<dyn Observer>>>) {
        self.host.observer = observer;
    }

    pub fn gpu(&self) -> Option<&Accelerator> {
        self.gpu.as_ref()
    }

    fn gpu_holding(&mut self, cache: usize) -> Option<&mut Accelerator> {
        self.gpu.as_mut().filter(|gpu| gpu.holds_cache(cache))
    }

    /// The sequences' caches that the CPU keeps.
    fn host_caches<'a>(&'a mut self, spec: &'a Spec) -> impl Iterator<Item = (&'a mut KvLayer, &'a Cache)> {
        let is_here = |index| !self.gpu.as_ref().is_some_and(|gpu| gpu.holds_cache(index));
        let all = self.host.caches.iter_mut().zip(&spec.caches).enumerate();
        all.filter(move |(index, (_, of))| of.region == Region::Sequences && is_here(*index)).map(|(_, pair)| pair)
    }

    /// Copies cells of one cache out, each as [`Capacity::row_bytes`] bytes.
    pub fn read_cells(&mut self, cache: usize, cells: &[usize], rows: &mut [u8]) -> Result<()> {
        if let Some(gpu) = self.gpu_holding(cache) {
            return gpu.read_cells(cache, cells, rows);
        }
        let cache = &self.host.caches[cache];
        cells.iter().zip(rows.chunks_exact_mut(cache.row_bytes())).for_each(|(&cell, row)| cache.read_row(cell, row));
        Ok(())
    }

    /// Fills cells of one cache from what [`read_cells`](Self::read_cells) gave: `(row, cell)` for each.
    pub fn write_cells(&mut self, cache: usize, moves: &[(usize, usize)], rows: &[u8]) -> Result<()> {
        if let Some(gpu) = self.gpu_holding(cache) {
            return gpu.write_cells(cache, moves, rows);
        }
        let cache = &mut self.host.caches[cache];
        let len = cache.row_bytes();
        moves.iter().for_each(|&(row, cell)| cache.write_row(cell, &rows[row * len..][..len]));
        Ok(())
    }

    /// Copies `(from, to)` cells in every cache of the sequences.
    pub fn copy_cells(&mut self, spec: &Spec, moves: &[(usize, usize)]) -> Result<()> {
        for (cache, _) in self.host_caches(spec) {
            moves.iter().for_each(|&(from, to)| cache.copy_cell(from, to));
        }
        self.gpu.as_mut().filter(|_| !moves.is_empty()).map_or(Ok(()), |gpu| gpu.copy_cells(moves))
    }

    /// Rotates the keys of cells that have moved by the given distances.
    pub fn shift_keys(&mut self, spec: &Spec, shifts: &[(usize, Pos)]) -> Result<()> {
        if shifts.is_empty() {
            return Ok(());
        }
        for (index, (cache, of)) in self.host.caches.iter_mut().zip(&spec.caches).enumerate() {
            if let Some(rope) = of.rope.filter(|_| !self.gpu.as_ref().is_some_and(|gpu| gpu.holds_cache(index))) {
                self.rotaries[rope].shift_keys(cache, of, shifts);
            }
        }
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.shift_keys(spec, &self.rotaries, shifts))
    }

    /// Overwrites what the sequences' caches and states hold.
    pub fn wipe(&mut self, spec: &Spec) -> Result<()> {
        self.host_caches(spec).for_each(|(cache, _)| cache.clear());
        self.host.states.iter_mut().for_each(|states| states.fill(0.0));
        self.gpu.as_mut().map_or(Ok(()), Accelerator::wipe)
    }

    /// One sequence's recurrent state, layer by layer.
    pub fn states(&mut self, seq: usize) -> impl Iterator<Item = &mut [f32]> {
        let sequences = self.sequences;
        self.host.states.iter_mut().map(move |states| {
            let len = states.len() / sequences;
            &mut states[seq * len..][..len]
        })
    }

    pub fn copy_states(&mut self, from: usize, to: usize) {
        for states in &mut self.host.states {
            let len = states.len() / self.sequences;
            states.copy_within(from * len..(from + 1) * len, to * len);
        }
    }
}
