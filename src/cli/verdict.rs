//! Whether a model file will run, and what about it would be slow.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use hearth::placement::Rates;
use hearth::{Context, ContextOptions, DType, Depth, Isa, LoadOptions, Model, Source};
use hearth_base::Result;
use hearth_base::gguf::Magic;
use indicatif::HumanBytes;

use crate::{machine, plan};

/// The error says why it will not run. Otherwise there is a sentence for each drawback.
pub fn drawbacks(path: &Path) -> Result<Vec<String>> {
    let model = Model::load(Source::Path(path), LoadOptions { depth: Depth::Shapes, ..LoadOptions::default() })?;
    let mut notes = slow_on_this_machine(&model);
    if model.spec().is_some_and(|spec| spec.is_assistant) {
        notes.push("it only drafts for another model, and stays on the CPU".into());
    } else {
        notes.extend(model.mtp_head().map(|_| "its head for multi-token prediction stays on the CPU".into()));
        notes.extend(kept_on_the_cpu(model)?);
    }
    Ok(notes)
}

fn slow_on_this_machine(model: &Model) -> Vec<String> {
    let has = |dtype| model.files().tensors.iter().any(|tensor| tensor.spec.dtype == dtype);
    let isa = Isa::chosen();
    let mut notes = Vec::from_iter(machine::memory().filter(|&memory| memory < model.bytes()).map(|memory| {
        format!("it is larger than the {} of memory, so part of it will be read from disk", HumanBytes(memory))
    }));
    let cases = [
        (isa == Isa::Scalar, "the CPU's kernels use no vector instructions here, and are slow"),
        (isa == Isa::Avx2 && has(DType::Q2_K), "with AVX2, Q2_K generates no faster than in llama.cpp"),
        (model.files().magic == Magic::Hearth, "a sparsified model gets no lookahead"),
    ];
    notes.extend(cases.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned()));
    notes
}

/// What no GPU would take, however large.
fn kept_on_the_cpu(model: Arc<Model>) -> Result<Vec<String>> {
    let context = Context::new(model, ContextOptions { context: 512, ..ContextOptions::default() })?;
    let forecast = context.forecast(1 << 50, Rates::default())?;
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for (block, obstacle) in forecast.footprint.blocks.iter().zip(forecast.obstacles) {
        obstacle.into_iter().for_each(|reason| layers.entry(reason).or_default().push(block.layer));
    }
    let note = |(reason, mut layers): (String, Vec<usize>)| {
        layers.dedup();
        format!("blocks of layers {} stay on the CPU: {reason}", plan::ranges(&layers))
    };
    let head = forecast.head_obstacle.map(|reason| format!("the output head stays on the CPU: {reason}"));
    Ok(layers.into_iter().map(note).chain(head).collect())
}
