//! The one forward pass.

mod embed;
mod layer;

use crate::batch::Entry;
use crate::exec::gpu::{Accelerator, Needs};
use crate::exec::{Cpu, Ops, Reg};
use crate::model::Spec;
use crate::model::spec::{Classifier, Head, KeyValue, Stack};
use hearth_base::Result;
use layer::{Wanted, layer, normed};
use std::ops::Range;

/// One step through one stack of layers.
pub struct Pass<'a> {
    pub spec: &'a Spec,
    pub stack: &'a Stack,
    /// The stack is the encoder, whose result a decoder may read.
    pub encodes: bool,
    pub entries: &'a [Entry],
    pub given_embeddings: &'a [f32],
    /// Where the step's outputs go, a row for each.
    pub logits: Option<&'a mut [f32]>,
    pub embeddings: Option<&'a mut [f32]>,
    /// Asked before each layer.
    pub abort: &'a mut dyn FnMut() -> bool,
}

/// Returns false if the pass was aborted.
pub fn run(cpu: &mut Cpu<'_>, gpu: Option<&mut Accelerator>, mut pass: Pass<'_>) -> Result<bool> {
    let Pass { spec, stack, .. } = pass;
    let wanted = match cpu.step.outputs.len() {
        0 => Wanted::Nothing,
        outputs if outputs < cpu.step.tokens() => Wanted::Outputs,
        _ => Wanted::Everything,
    };
    embed::embed(cpu, spec, pass.entries, pass.given_embeddings)?;
    let Range { start, end } = stack.layers;
    let first_on_gpu = gpu.as_ref().map_or(end, |gpu| gpu.first_layer());
    if !layers(cpu, &mut pass, start..first_on_gpu, wanted)? {
        return Ok(false);
    }
    let only_logits = wanted != Wanted::Nothing && pass.logits.is_some() && pass.embeddings.is_none();
    let gpu_head = spec.head.as_ref().filter(|_| only_logits && gpu.as_ref().is_some_and(|gpu| gpu.has_head()));
    if let Some(gpu) = gpu.filter(|_| first_on_gpu < end || gpu_head.is_some()) {
        let mut gpu = gpu.begin(cpu)?;
        if !layers(&mut gpu, &mut pass, first_on_gpu..end, wanted)? {
            return Ok(false);
        }
        if let (Some(head), Some(out)) = (gpu_head, pass.logits.as_deref_mut()) {
            let result = normed(&mut gpu, Reg::Normed, stack.norm.as_ref())?;
            return gpu.logits(result, head, out).map(|()| true);
        }
        gpu.hand_back(if wanted == Wanted::Nothing { &[] } else { &[Reg::Residual] })?;
    }
    if wanted == Wanted::Nothing {
        return Ok(true);
    }

    let result = normed(cpu, Reg::Normed, stack.norm.as_ref())?;
    if pass.encodes {
        offer_to_decoder(cpu, spec, result)?;
    }
    if let Some(out) = pass.embeddings {
        let projected =
            spec.projection.as_ref().map(|linear| cpu.linear(result, &[(linear, Reg::Out)]).map(|()| Reg::Out));
        out.copy_from_slice(cpu.values(projected.unwrap_or(Ok(result))?));
    }
    if let (Some(out), Some(head)) = (pass.logits, &spec.head) {
        logits(cpu, head, result, out)?;
    }
    Ok(true)
}

fn logits(cpu: &mut Cpu<'_>, head: &Head, result: Reg, out: &mut [f32]) -> Result<()> {
    cpu.head(result, head)?;
    if let Some(cap) = head.softcap {
        cpu.update(Reg::Logits, |_, row| hearth_cpu::softcap(row, cap));
    }
    out.copy_from_slice(cpu.values(Reg::Logits));
    Ok(())
}

/// The logits of an earlier pass, from its embeddings.
pub fn late_logits(cpu: &mut Cpu<'_>, head: &Head, embeddings: &[f32], out: &mut [f32]) -> Result<()> {
    let width = head.linear.weight.cols;
    cpu.fill(Reg::Normed, embeddings.len() / width, width, |index, row| {
        row.copy_from_slice(&embeddings[index * width..][..width]);
    })?;
    logits(cpu, head, Reg::Normed, out)
}

/// Returns false if the pass was aborted. `wanted` is for the stack's last layer.
fn layers<'a>(ops: &mut impl Ops<'a>, pass: &mut Pass<'_>, range: Range<usize>, wanted: Wanted) -> Result<bool> {
    for index in range {
        if (pass.abort)() {
            return Ok(false);
        }
        layer(ops, pass.spec, index, if index + 1 == pass.stack.layers.end { wanted } else { Wanted::Everything })?;
    }
    Ok(true)
}

/// What the layers and the head would need of a GPU.
pub fn gpu_needs(spec: &Spec) -> Result<Needs> {
    Needs::of(spec, |probe, index| match (index, &spec.decoder, &spec.head) {
        (Some(index), ..) => layer(probe, spec, index, Wanted::Outputs),
        (None, Some(stack), Some(head)) => {
            let result = normed(probe, Reg::Normed, stack.norm.as_ref())?;
            probe.linear(result, &[(&head.linear, Reg::Logits)])
        }
        _ => Ok(()),
    })
}

/// Stores the keys and values that each decoder layer makes of the encoder's result, once for all later tokens.
fn offer_to_decoder(cpu: &mut Cpu<'_>, spec: &Spec, encoded: Reg) -> Result<()> {
    for cross in spec.layers.iter().filter_map(|layer| layer.cross.as_ref()) {
        if let Some(KeyValue { key, value, .. }) = &cross.body.key_value {
            cpu.linear(encoded, &[(key, Reg::Key), (value, Reg::Value)])?;
            cpu.store(cross.body.cache)?;
        }
    }
    Ok(())
}

/// Replaces a pooled embedding by its scores.
pub fn classify(cpu: &mut Cpu<'_>, classifier: &Classifier, pooled: &mut Vec<f32>) -> Result<()> {
    cpu.fill(Reg::Residual, 1, pooled.len(), |_, row| row.copy_from_slice(pooled))?;
    let mut result = Reg::Residual;
    if let Some(hidden) = &classifier.hidden {
        cpu.linear(result, &[(hidden, Reg::Normed)])?;
        // A cap of 1 is tanh.
        cpu.update(Reg::Normed, |_, row| hearth_cpu::softcap(row, 1.0));
        result = Reg::Normed;
    }
    if let Some(output) = &classifier.output {
        cpu.linear(result, &[(output, Reg::Out)])?;
        result = Reg::Out;
    }
    pooled.clear();
    pooled.extend_from_slice(cpu.values(result));
    if classifier.softmax {
        hearth_cpu::softmax(pooled);
    }
    Ok(())
}
