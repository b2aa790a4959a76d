//! What a caller asks of a context, and the sizes that follow.

use crate::batch::MAX_SEQUENCES;
use crate::exec::gpu::Wishes;
use crate::exec::{Capacity, RopeOptions};
use crate::model::{Pooling, Spec};
use hearth_base::quant::DType;
use hearth_base::{Result, ensure};

/// The longest context, in tokens.
pub const MAX_CONTEXT: usize = 1 << 25;
/// Context lengths are rounded up to a multiple of this.
const CONTEXT_UNIT: usize = 256;
const CACHE_TYPES: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::Q8_0, DType::Q4_0];

/// [`Context::options`](super::Context::options) gives these back with the sizes that are really in force.
#[derive(Clone, Copy, Debug)]
pub struct ContextOptions {
    /// Tokens that all sequences together can hold; 0 is the model's trained length.
    pub context: usize,
    /// The most tokens in one decode.
    pub batch: usize,
    /// The most tokens that pass through the layers together; 0 is `batch`.
    pub step: usize,
    pub sequences: usize,
    /// All sequences share the context, and can share tokens; otherwise each has an equal part.
    pub unified: bool,
    /// Threads for single tokens and for batches. 0 is one for each usable CPU, and no more than that ever run.
    pub threads: usize,
    pub batch_threads: usize,
    /// Run all the threads asked for even on fewer CPUs, to show that results do not depend on their number.
    pub oversubscribe: bool,
    /// Output embeddings, for every token.
    pub embeddings: bool,
    /// `None` is the model's own.
    pub pooling: Option<Pooling>,
    /// `None` is the model's own.
    pub causal: Option<bool>,
    pub rope: RopeOptions,
    pub key_type: DType,
    pub value_type: DType,
    /// Bytes of GPU memory for experts; 0 leaves it to placement.
    pub expert_cache: u64,
}

impl Default for ContextOptions {
    fn default() -> Self {
        Self {
            context: 512,
            batch: 2048,
            step: 512,
            sequences: 1,
            unified: false,
            threads: 0,
            batch_threads: 0,
            oversubscribe: false,
            embeddings: false,
            pooling: None,
            causal: None,
            rope: RopeOptions::default(),
            key_type: DType::F16,
            value_type: DType::F16,
            expert_cache: 0,
        }
    }
}

impl ContextOptions {
    /// Fills in what was left to the model, and rounds the sizes. `spec` is `None` for a bare vocabulary.
    pub(super) fn resolved(mut self, spec: Option<&Spec>) -> Result<Self> {
        self.sequences = self.sequences.max(1);
        ensure!(
            self.sequences <= MAX_SEQUENCES,
            "{} sequences were asked for; the limit is {MAX_SEQUENCES}",
            self.sequences
        );
        ensure!(self.batch > 0 || self.step > 0, "the batch size and the step size cannot both be zero");
        for dtype in [self.key_type, self.value_type] {
            ensure!(CACHE_TYPES.contains(&dtype), "a {dtype} cache is not supported; use one of {CACHE_TYPES:?}");
        }
        if self.context == 0 {
            self.context = spec.map_or(0, |spec| spec.context_length);
        }
        ensure!(
            (1..=MAX_CONTEXT).contains(&self.context),
            "a context of {} tokens is outside 1 to {MAX_CONTEXT}",
            self.context
        );
        let causal = *self.causal.get_or_insert(spec.is_none_or(|spec| spec.causal));
        self.pooling.get_or_insert(spec.map_or(Pooling::None, |spec| spec.pooling));

        self.batch =
            if self.batch == 0 { self.step } else { self.batch }.min(if causal { self.context } else { MAX_CONTEXT });
        self.step = if self.step == 0 { self.batch } else { self.step.min(self.batch) };
        let share = self.context.next_multiple_of(CONTEXT_UNIT) / self.streams();
        self.context = share.next_multiple_of(CONTEXT_UNIT) * self.streams();
        Ok(self)
    }

    pub(super) fn threads_for(&self, tokens: usize) -> usize {
        let threads = if tokens == 1 { self.threads } else { self.batch_threads };
        if threads == 0 { usize::MAX } else { threads }
    }

    pub(super) fn streams(&self) -> usize {
        if self.unified { 1 } else { self.sequences }
    }

    /// The most tokens that one sequence can hold.
    pub fn sequence_length(&self) -> usize {
        self.context / self.streams()
    }

    pub(super) fn gpu_wishes(&self) -> Wishes {
        // Without causality a batch must fit in one step.
        Wishes { may_shorten_steps: self.causal == Some(true), expert_cache: self.expert_cache }
    }

    pub(super) fn capacity(&self, spec: Option<&Spec>) -> Capacity {
        Capacity {
            cells: if spec.is_some_and(|spec| spec.decoder.is_some()) { self.context } else { 0 },
            encoded_cells: if spec.is_some_and(|spec| spec.encoder.is_some()) {
                self.step.next_multiple_of(64)
            } else {
                0
            },
            sequences: self.sequences,
            sequence_length: self.sequence_length(),
            step_tokens: self.step,
            key_type: self.key_type,
            value_type: self.value_type,
        }
    }
}
