//! A context: one user's sequences, caches and threads on a shared model.

mod decode;
mod options;
mod outputs;
mod sequences;
mod state;

pub use decode::DecodeError;
pub use options::{ContextOptions, MAX_CONTEXT};
pub use state::{STATE_HEADER_BYTES, StateScope};

use crate::adapter::{Adapters, Lora};
use crate::exec::{Capacity, Executor, Observer, Step, Work, gpu, scratch_bytes};
use crate::forward;
use crate::memory::{Cells, Memory};
use crate::model::{Model, Pooling, Spec};
use hearth_base::sys::pool::Pool;
use hearth_base::sys::try_copied;
use hearth_base::{Result, ensure, err, info, warn};
use outputs::Outputs;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// What the context has done since its counters were reset. A decode of one token counts as generation.
#[derive(Clone, Copy, Debug)]
pub struct Timings {
    pub start: Instant,
    /// From the start of loading the model until the context was ready.
    pub load: Duration,
    pub prompt_time: Duration,
    pub prompt: Work,
    pub generation_time: Duration,
    pub generation: Work,
}

impl Timings {
    fn new(start: Instant, load: Duration) -> Self {
        let (time, work) = (Duration::ZERO, Work::default());
        Self { start, load, prompt_time: time, prompt: work, generation_time: time, generation: work }
    }
}

/// Bytes of host memory at the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub model: u64,
    pub caches: u64,
    /// An estimate.
    pub scratch: u64,
}

pub struct Context {
    model: Arc<Model>,
    options: ContextOptions,
    capacity: Capacity,
    memory: Memory,
    /// `None` when the model was loaded without its weights.
    executor: Option<Executor>,
    adapters: Adapters,
    step: Step,
    outputs: Outputs,
    abort: Option<Box<dyn FnMut() -> bool + Send>>,
    timings: Timings,
    /// The most tokens, and the most outputs, that any step has had.
    peak: (usize, usize),
}

impl Context {
    pub fn new(model: Arc<Model>, options: ContextOptions) -> Result<Self> {
        let spec = model.spec();
        let mut options = options.resolved(spec)?;
        let mut capacity = options.capacity(spec);
        let memory = Memory {
            cells: Cells::new(capacity.cells / options.streams(), options.streams())?,
            encoded: Cells::new(capacity.encoded_cells, 1)?,
            recurrent: spec.is_some_and(Spec::is_recurrent).then(|| vec![None; options.sequences]),
        };
        let executor = model.runnable().ok().map(|spec| {
            let pool = if options.oversubscribe { Pool::oversubscribed() } else { Pool::default() };
            let gpu = gpu::attach(&model, &mut capacity, &options.gpu_wishes(), || forward::gpu_needs(spec))?;
            if capacity.step_tokens < options.step {
                info!("steps of {} tokens, not {}, to leave the VRAM for weights", capacity.step_tokens, options.step);
                options.step = capacity.step_tokens;
            }
            let mut executor = Executor::new(spec, &capacity, &options.rope, pool, gpu)?;
            executor.join_cold_store(&model, spec)?;
            let (length, trained) = (options.sequence_length(), spec.context_length);
            if length > trained.next_multiple_of(256) {
                warn!("a sequence may hold {length} tokens, but the model was trained on {trained}");
            }
            let mebibytes = capacity.bytes(spec) as f64 / f64::from(1 << 20);
            info!(
                "context of {} tokens for {} sequences; caches of {mebibytes:.1} MiB",
                options.context, options.sequences
            );
            Ok::<_, hearth_base::Error>(executor)
        });
        Ok(Self {
            executor: executor.transpose()?,
            timings: Timings::new(model.load_started, model.load_started.elapsed()),
            model,
            options,
            capacity,
            memory,
            adapters: Adapters::default(),
            step: Step::default(),
            outputs: Outputs::default(),
            abort: None,
            peak: (0, 0),
        })
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    pub fn options(&self) -> &ContextOptions {
        &self.options
    }

    pub fn pooling(&self) -> Pooling {
        self.options.pooling.unwrap_or_default()
    }

    pub fn is_causal(&self) -> bool {
        self.options.causal.unwrap_or(true)
    }

    pub fn set_causal(&mut self, causal: bool) {
        self.options.causal = Some(causal);
    }

    pub fn set_embeddings(&mut self, embeddings: bool) {
        self.options.embeddings = embeddings;
    }

    pub fn set_threads(&mut self, threads: usize, batch_threads: usize) {
        (self.options.threads, self.options.batch_threads) = (threads, batch_threads);
    }

    /// Asked between layers, on the decoding thread; true stops the decode.
    pub fn set_abort(&mut self, abort: Option<Box<dyn FnMut() -> bool + Send>>) {
        self.abort = abort;
    }

    /// Shows later decodes to `observer`, which slows them.
    pub fn set_observer(&mut self, observer: Option<Arc<Mutex<dyn Observer>>>) -> Result<()> {
        Self::running(&self.model, &mut self.executor).map(|(_, executor)| executor.set_observer(observer))
    }

    /// Replaces the adapters in use, each with its strength.
    pub fn set_loras(&mut self, mut loras: Vec<(Arc<Lora>, f32)>) -> Result<()> {
        ensure!(loras.iter().all(|(lora, _)| lora.belongs_to(&self.model)), "an adapter was loaded for another model");
        loras.retain(|&(_, strength)| strength != 0.0);
        self.adapters.loras = loras;
        Ok(())
    }

    /// Adds a vector to the residual after each of `layers`. `vectors` has one of `width` per layer from layer 1 on;
    /// none at all switches them off.
    pub fn set_control_vectors(&mut self, vectors: &[f32], width: usize, layers: RangeInclusive<usize>) -> Result<()> {
        if vectors.is_empty() {
            self.adapters.control.clear();
            return Ok(());
        }
        let spec = self.model.runnable()?;
        ensure!(width == spec.width, "the control vectors are {width} wide, but the model is {}", spec.width);
        let decoder = spec.decoder.as_ref().ok_or_else(|| err!("control vectors need a model with a decoder"))?;
        let mut control = vec![None; decoder.layers.end];
        for (layer, vector) in (1..decoder.layers.len()).zip(vectors.chunks_exact(width)) {
            control[decoder.layers.start + layer] =
                layers.contains(&layer).then(|| try_copied(vector)).transpose()?.map(Into::into);
        }
        self.adapters.control = control;
        Ok(())
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    pub fn reset_timings(&mut self) {
        self.timings = Timings::new(Instant::now(), self.timings.load);
    }

    pub fn footprint(&self) -> Footprint {
        let Some(spec) = self.model.spec() else { return Footprint::default() };
        let scratch = scratch_bytes(spec, self.options.step, self.options.sequences);
        Footprint { model: self.model.bytes(), caches: self.capacity.bytes(spec), scratch }
    }

    /// What placement would choose from for this context, given a VRAM budget. A model's header is enough.
    pub fn device_footprint(&self, budget: u64) -> Result<crate::placement::Footprint> {
        let spec = self.model.spec().ok_or_else(|| err!("only the model's vocabulary was loaded"))?;
        let (needs, mut capacity) = (forward::gpu_needs(spec)?, self.capacity);
        gpu::footprint(&self.model, spec, &needs, &mut capacity, &self.options.gpu_wishes(), budget)
    }

    /// What this context has on a GPU at this moment; `None` if it runs on the CPU alone.
    pub fn placement(&self) -> Option<crate::placement::Plan> {
        Some(self.executor.as_ref()?.gpu()?.plan())
    }

    /// Call once cells have been given out, and before they are written.
    fn claim_memory(&mut self) -> Result<()> {
        let (spec, executor) = Self::running(&self.model, &mut self.executor)?;
        self.peak = (self.peak.0.max(self.step.tokens()), self.peak.1.max(self.step.outputs.len()));
        let used = Capacity { cells: self.memory.cells.touched(), step_tokens: self.peak.0, ..self.capacity };
        executor.claim(spec, &used, self.peak.1)
    }

    /// The model's spec and the executor, for a context that can compute.
    fn running<'a>(model: &'a Model, executor: &'a mut Option<Executor>) -> Result<(&'a Spec, &'a mut Executor)> {
        Ok((model.runnable()?, executor.as_mut().ok_or_else(|| err!("the model was loaded without its weights"))?))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        for (phase, work) in [("prompts", self.timings.prompt), ("generation", self.timings.generation)] {
            if work.tokens > 0 {
                info!("{phase}: {work}");
            }
        }
    }
}
