//! How device memory is laid out, and from the same rules, how much of it a plan takes.

use super::needs::{Needs, Part, Widths};
use crate::exec::{Capacity, Reg};
use crate::model::spec::Cache;
use crate::model::{Spec, WeightId};
use crate::placement::{Footprint, LayerFootprint};
use hearth_base::quant::DType;
use hearth_cpu::KvShape;
use hearth_gpu::{Attention, CacheRows, Carver, DeviceMatrix, Span, codes_bytes, partial_sum_bytes};

/// Logits are made this many rows at a time, as a row can be a megabyte.
const LOGIT_ROWS: usize = 32;
/// Each table in [`Scratch::tables`] and [`Scratch::routes`] starts on a multiple of this.
pub(super) const TABLE_ALIGNMENT: usize = 16;

/// Where a part's weights are.
pub(super) struct PartSpans {
    /// The matrices, then the vectors.
    pub fixed: Vec<(WeightId, Span)>,
    pub banks: Vec<Span>,
}

impl Part {
    pub fn lay_out(&self, carver: &mut Carver, slots: usize) -> PartSpans {
        let matrices = self.matrices.iter().map(|weight| (weight.id, weight.bytes()));
        let vectors = self.vectors.iter().map(|vector| (vector.id, size_of_val(&**vector)));
        PartSpans {
            fixed: matrices.chain(vectors).map(|(id, bytes)| (id, carver.bytes(bytes))).collect(),
            banks: self.units.banks.iter().map(|bank| carver.bytes(slots * bank.unit_bytes())).collect(),
        }
    }

    /// All but the units themselves, with the most that padding can add to their banks.
    fn fixed_bytes(&self) -> u64 {
        let padding = self.units.banks.len() * Carver::measure(|carver| carver.bytes(1));
        (Carver::measure(|carver| self.lay_out(carver, 0)) + padding) as u64
    }
}

/// One layer's cache.
#[derive(Clone, Copy)]
pub(super) struct DeviceCache {
    pub keys: DeviceMatrix,
    pub values: DeviceMatrix,
    pub shape: KvShape,
}

impl DeviceCache {
    pub fn lay_out(carver: &mut Carver, capacity: &Capacity, cache: &Cache) -> Self {
        let shape = capacity.kv_shape(cache);
        let [keys, values] = halves(&shape).map(|(dtype, cols)| DeviceMatrix {
            span: carver.bytes(shape.cells * dtype.row_bytes(cols)),
            dtype,
            rows: shape.cells,
            cols,
        });
        Self { keys, values, shape }
    }
}

/// The type and the length of a cell's keys, and of its values.
fn halves(shape: &KvShape) -> [(DType, usize); 2] {
    [(shape.key_type, shape.kv_heads * shape.key_dim), (shape.value_type, shape.kv_heads * shape.value_dim)]
}

/// A context's working memory.
pub(super) struct Scratch {
    pub registers: [Span; Reg::COUNT],
    /// Two activations rounded to 8 bits.
    pub rounded: [Span; 2],
    /// Partial results within one operation.
    pub partial: Span,
    /// The predictor's choice, a bit for each token and neuron.
    pub selection: Span,
    /// What the host works out for a step: cells, outputs, rotations and masks.
    pub tables: Span,
    /// Each expert's tokens and their weights.
    pub routes: Span,
    pub logit_rows: usize,
}

impl Scratch {
    pub fn lay_out(carver: &mut Carver, widths: &Widths, spec: &Spec, capacity: &Capacity) -> Self {
        let (tokens, logit_rows) = (capacity.step_tokens, capacity.step_tokens.min(LOGIT_ROWS));
        let rows = |reg| if reg == Reg::Logits as usize { logit_rows } else { tokens };
        let attention = Attention::scratch_bytes(widths.heads, widths.value_dim, capacity.cells, tokens);
        let shapes = widths.by_input.iter().copied().chain([(widths.neurons, spec.width)]);
        let partial = shapes.map(|(rows, cols)| partial_sum_bytes(rows, cols, tokens)).fold(attention, usize::max);
        let masks = 1 + usize::from(spec.window.is_some());
        let angles: usize = spec.ropes.iter().map(|rope| rope.dims * 4).sum();
        let table_bytes = tokens * (8 + angles + masks * padded_cells(capacity.cells) / 8);
        Self {
            registers: std::array::from_fn(|reg| carver.words(rows(reg) * widths.registers[reg])),
            rounded: [(); 2].map(|()| carver.bytes(codes_bytes(tokens * widths.rounded))),
            partial: carver.bytes(partial),
            selection: carver.bytes(tokens * widths.neurons.div_ceil(64) * 8),
            tables: carver.bytes(table_bytes + (2 + spec.ropes.len() + masks) * TABLE_ALIGNMENT),
            routes: carver.bytes(tokens * widths.experts_used * 8 + 2 * TABLE_ALIGNMENT),
            logit_rows,
        }
    }
}

/// Attention covers a multiple of 256 cells, so that one graph serves that many tokens.
pub(super) fn padded_cells(cells: usize) -> usize {
    cells.next_multiple_of(256)
}

impl Needs {
    pub(super) fn scratch_bytes(&self, spec: &Spec, capacity: &Capacity) -> u64 {
        Carver::measure(|carver| Scratch::lay_out(carver, &self.widths, spec, capacity)) as u64
    }

    /// The last layer that cannot run on a GPU in this context, and why.
    pub(super) fn last_obstacle(&self, spec: &Spec, capacity: &Capacity) -> Option<(usize, String)> {
        let in_cache = |cache: usize| {
            let shape = capacity.kv_shape(&spec.caches[cache]);
            let mut rows = halves(&shape).into_iter();
            let (dtype, cols) = rows.find(|&(dtype, cols)| !CacheRows::supports(dtype, cols))?;
            Some(format!("a {dtype} cache with rows of {cols}"))
        };
        let obstacle = |part: &Part| part.obstacle.clone().or_else(|| in_cache(part.cache?));
        self.layers.iter().enumerate().rev().find_map(|(layer, part)| Some((layer, obstacle(part)?)))
    }

    /// The bytes that placement has to share out, with heat that is only a guess. It needs no device and no weights.
    pub fn footprint(&self, spec: &Spec, capacity: &Capacity) -> Footprint {
        let kv_bytes =
            |cache: usize| Carver::measure(|carver| DeviceCache::lay_out(carver, capacity, &spec.caches[cache]));
        let layer = |part: &Part| LayerFootprint {
            fixed_bytes: part.fixed_bytes(),
            kv_bytes: part.cache.map_or(0, kv_bytes) as u64,
            unit_bytes: part.units.unit_bytes() as u64,
            heat: part.units.guessed_heat(),
            always_waits: part.has_cpu_step || part.has_router,
        };
        Footprint {
            layers: self.layers.iter().map(layer).collect(),
            head_bytes: self.head.fixed_bytes(),
            cpu_only_layers: self.last_obstacle(spec, capacity).map_or(0, |(layer, _)| layer + 1),
            cpu_only_head: self.head.obstacle.is_some(),
            scratch_bytes: self.scratch_bytes(spec, capacity),
            profiled: false,
        }
    }
}
