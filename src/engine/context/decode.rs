//! Running a batch: checking it, finding room for it, and passing it through the model in steps.

use super::Context;
use super::outputs::Request;
use crate::Pos;
use crate::batch::{Batch, Entry, Limits, MAX_SEQUENCES};
use crate::exec::{Run, Step, Work};
use crate::forward::{self, Pass};
use crate::memory::{Cells, Memory, Sight};
use crate::model::spec::{Scope, Stack};
use crate::model::{Pooling, Spec};
use hearth_base::sys::try_resize;
use hearth_base::{Error, Result, err};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// The batch breaks a rule. Nothing has changed.
    Invalid(Error),
    /// The cache has no room for the batch. Nothing has changed.
    NoRoom(Error),
    /// The abort callback asked to stop. Whole steps before that stay in the cache.
    Aborted,
    /// Memory, a file or a device failed. Whole steps before that stay in the cache.
    Failed(Error),
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(cause) | Self::NoRoom(cause) | Self::Failed(cause) => cause.fmt(f),
            Self::Aborted => f.write_str("the decode was aborted"),
        }
    }
}

impl std::error::Error for DecodeError {}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::new(error)
    }
}

impl Context {
    /// Adds the batch to its sequences and computes its outputs. A model with no decoder encodes instead.
    pub fn decode(&mut self, batch: &Batch) -> Result<(), DecodeError> {
        let model = Arc::clone(&self.model);
        let spec = model.runnable().map_err(DecodeError::Invalid)?;
        let Some(stack) = &spec.decoder else { return self.encode(batch) };
        // Without causality every token sees the later ones, so all must be in one step.
        let entries = if self.is_causal() { self.options.batch } else { self.options.step };
        let sequences = if self.options.unified { self.sequence_limit() } else { self.options.sequences };
        let limits = limits(spec, entries, sequences);
        batch.check(&limits, |seq| self.memory.span(seq)).map_err(DecodeError::Invalid)?;
        if spec.encoder.is_some() && self.memory.encoded.all().next().is_none() {
            return Err(DecodeError::Invalid(err!("this model must encode its input before it can decode")));
        }
        check_room(&self.memory.cells, &batch.entries).map_err(DecodeError::NoRoom)?;
        self.settle().map_err(DecodeError::Failed)?;
        let embeddings = self.options.embeddings;
        // Whoever pools seldom wants logits too, so they wait until asked for, where the embeddings can give them.
        let logits = !embeddings || self.pooling() == Pooling::None || spec.projection.is_some();
        self.process(spec, stack, false, batch, Request { logits, embeddings, all: embeddings })?;
        self.outputs.owes_logits = !logits;
        Ok(())
    }

    /// Passes the batch through the encoder in one step. A decoder reads the result until the next encode.
    pub fn encode(&mut self, batch: &Batch) -> Result<(), DecodeError> {
        let model = Arc::clone(&self.model);
        let spec = model.runnable().map_err(DecodeError::Invalid)?;
        let stack = spec.encoder.as_ref().ok_or_else(|| DecodeError::Invalid(err!("this model has no encoder")))?;
        batch.check(&limits(spec, self.options.step, MAX_SEQUENCES), |_| None).map_err(DecodeError::Invalid)?;
        self.memory.encoded.clear();
        self.process(spec, stack, true, batch, Request { logits: false, embeddings: true, all: true })
    }

    fn process(
        &mut self,
        spec: &Spec,
        stack: &Stack,
        encodes: bool,
        batch: &Batch,
        request: Request,
    ) -> Result<(), DecodeError> {
        let started = Instant::now();
        self.outputs.prepare(spec, &batch.entries, request).map_err(DecodeError::Failed)?;
        let single = batch.entries.len() == 1;
        let threads = self.options.threads_for(batch.entries.len());

        let (mut work, mut first_output) = (Work::default(), 0);
        for entries in batch.entries.chunks(self.options.step) {
            // The last token of a prompt can have a step to itself.
            self.step.generates = (single || self.options.step == 1) && entries[0].pos > 0;
            let job = Job { spec, stack, encodes, entries, given: &batch.embeddings, request, threads, first_output };
            match self.run_step(&job) {
                Ok(Some(done)) => work += done,
                stopped => {
                    self.undo_step(encodes, entries, stopped.is_err());
                    return Err(stopped.err().map_or(DecodeError::Aborted, DecodeError::Failed));
                }
            }
            first_output += self.step.outputs.len();
        }
        if request.embeddings {
            self.pool(spec, &batch.entries).map_err(DecodeError::Failed)?;
        }

        let timings = &mut self.timings;
        let (time, total) = match single {
            true => (&mut timings.generation_time, &mut timings.generation),
            false => (&mut timings.prompt_time, &mut timings.prompt),
        };
        *time += started.elapsed();
        *total += work;
        Ok(())
    }

    /// `None` if it was aborted.
    fn run_step(&mut self, job: &Job<'_>) -> Result<Option<Work>> {
        let causal = self.is_causal();
        plan(&mut self.step, &mut self.memory, job, causal)?;
        self.claim_memory()?;
        let (_, executor) = Self::running(&self.model, &mut self.executor)?;
        executor.rotate(&mut self.step)?;

        // A recurrent state cannot be rolled back, so its steps are only aborted before their first layer.
        let (callback, mut may_abort, recurrent) = (&mut self.abort, true, self.memory.recurrent.is_some());
        let mut abort =
            || std::mem::replace(&mut may_abort, !recurrent) && callback.as_mut().is_some_and(|abort| abort());
        let pass = Pass {
            spec: job.spec,
            stack: job.stack,
            encodes: job.encodes,
            entries: job.entries,
            given_embeddings: job.given,
            logits: self.outputs.logits.rows(job.first_output, self.step.outputs.len()),
            embeddings: self.outputs.embeddings.rows(job.first_output, self.step.outputs.len()),
            abort: &mut abort,
        };
        let (finished, work) =
            executor.run(job.threads, &self.step, &self.adapters, |cpu, gpu| forward::run(cpu, gpu, pass))?;
        for run in self.step.runs.iter().filter(|_| finished) {
            run.seqs.iter().for_each(|seq| self.memory.set_recurrent(seq, Some(job.entries[run.tokens.end - 1].pos)));
        }
        Ok(finished.then_some(work))
    }

    /// Takes an unfinished step's tokens out of the memory again.
    fn undo_step(&mut self, encodes: bool, entries: &[Entry], failed: bool) {
        self.outputs.forget();
        let cells = if encodes { &mut self.memory.encoded } else { &mut self.memory.cells };
        self.step.cells.drain(..).for_each(|cell| cells.release(cell));
        if failed && self.memory.recurrent.is_some() {
            // Some layers have taken the tokens in and others have not, so the states are of no use.
            entries.iter().flat_map(|entry| entry.seqs.iter()).for_each(|seq| self.memory.remove(seq, &(0..Pos::MAX)));
        }
    }

    fn pool(&mut self, spec: &Spec, entries: &[Entry]) -> Result<()> {
        let (pooling, classifier) = match self.pooling() {
            Pooling::None => return Ok(()),
            Pooling::Rank => (if self.is_causal() { Pooling::Last } else { Pooling::First }, spec.classifier.as_ref()),
            pooling => (pooling, None),
        };
        self.outputs.pool(entries, pooling);
        let Some(classifier) = classifier else { return Ok(()) };
        let (_, executor) = Self::running(&self.model, &mut self.executor)?;
        let classify = |cpu: &mut crate::exec::Cpu<'_>, _: Option<&mut _>| {
            self.outputs.pooled.iter_mut().try_for_each(|(_, pooled)| forward::classify(cpu, classifier, pooled))
        };
        executor.run(1, &self.step, &self.adapters, classify).map(drop)
    }
}

/// One step of a batch.
struct Job<'a> {
    spec: &'a Spec,
    stack: &'a Stack,
    encodes: bool,
    entries: &'a [Entry],
    given: &'a [f32],
    request: Request,
    threads: usize,
    /// Outputs that the earlier steps made.
    first_output: usize,
}

fn limits(spec: &Spec, entries: usize, sequences: usize) -> Limits {
    let learned = spec.embedding.positions.as_ref().map(|(table, first)| table.rows.saturating_sub(*first) as Pos);
    Limits {
        entries,
        sequences,
        vocab_size: spec.vocab_size,
        width: spec.width,
        positions: learned.unwrap_or(Pos::MAX),
    }
}

fn check_room(cells: &Cells, entries: &[Entry]) -> Result<()> {
    let mut needed = [0u32; MAX_SEQUENCES];
    for entry in entries {
        let mut seqs = entry.seqs.iter();
        needed[cells.stream(seqs.next().unwrap_or(0))] += 1;
        hearth_base::ensure!(
            cells.is_shared() || seqs.next().is_none(),
            "only a unified cache can hold a token of several sequences"
        );
    }
    for (stream, &needed) in needed.iter().enumerate().filter(|&(_, &needed)| needed > 0) {
        let room = cells.room(stream);
        hearth_base::ensure!(
            needed as usize <= room,
            "the cache has room for {room} more tokens, but the batch needs {needed}"
        );
    }
    Ok(())
}

/// Gives the step's tokens their cells, and works out what each may see.
fn plan(step: &mut Step, memory: &mut Memory, job: &Job<'_>, causal: bool) -> Result<()> {
    let (spec, entries) = (job.spec, job.entries);
    step.cells.clear();
    step.positions.clear();
    step.positions.extend(entries.iter().map(|entry| entry.pos));
    step.outputs.clear();
    step.outputs.extend((0..entries.len()).filter(|&index| job.request.all || entries[index].output));

    step.runs.clear();
    let mut begun = crate::SeqSet::default();
    for run in entries.chunk_by(|a, b| a.seqs == b.seqs).filter(|_| memory.recurrent.is_some()) {
        let (seqs, start) = (run[0].seqs, step.runs.last().map_or(0, |run| run.tokens.end));
        let fresh = seqs.first().is_some_and(|seq| !begun.contains(seq) && memory.recurrent_at(seq).is_none());
        step.runs.push(Run { tokens: start..start + run.len(), seqs, fresh });
        begun = begun.union(seqs);
    }

    let own = if job.encodes { &mut memory.encoded } else { &mut memory.cells };
    for entry in entries {
        step.cells.push(own.insert(entry.pos, entry.seqs).ok_or_else(|| err!("the cache is full"))?);
    }
    if spec.first_attention().is_some_and(|attention| attention.position_bias.is_some()) {
        step.cell_positions.clear();
        step.cell_positions.try_reserve(own.capacity())?;
        step.cell_positions.extend(&own.positions()[..own.extent() * 64]);
    }

    let masks = [
        (Scope::All, !job.encodes, &memory.cells, Sight { causal: causal || spec.always_causal, window: None }),
        (Scope::Window, spec.window.is_some(), &memory.cells, Sight { causal, window: spec.window }),
        (Scope::Encoded, spec.encoder.is_some(), &memory.encoded, Sight { causal: false, window: None }),
    ];
    for (scope, _, cells, sight) in masks.into_iter().filter(|&(_, used, ..)| used) {
        let mask = &mut step.masks[scope as usize];
        mask.words = cells.extent();
        // Room for a full cache at once, so that generation never has to grow it.
        mask.bits.try_reserve((cells.capacity() / 64).saturating_sub(mask.bits.len()))?;
        try_resize(&mut mask.bits, entries.len() * mask.words, 0)?;
        for (entry, row) in entries.iter().zip(mask.bits.chunks_exact_mut(mask.words)) {
            cells.mask(entry.seqs.first().unwrap_or(0), entry.pos, sight, row);
        }
    }
    Ok(())
}
