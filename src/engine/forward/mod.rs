//! The one forward pass.

mod embed;
mod layer;

use crate::batch::Entry;
use crate::exec::{Cpu, Ops, Reg};
use crate::model::Spec;
use crate::model::spec::{Classifier, KeyValue, Stack};
use hearth_base::Result;
use layer::{Wanted, layer, normed};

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
pub fn run(cpu: &mut Cpu<'_>, pass: Pass<'_>) -> Result<bool> {
    let Pass { spec, stack, .. } = pass;
    let wanted = match cpu.step.outputs.len() {
        0 => Wanted::Nothing,
        outputs if outputs < cpu.step.tokens() => Wanted::Outputs,
        _ => Wanted::Everything,
    };
    embed::embed(cpu, spec, pass.entries, pass.given_embeddings)?;
    for index in stack.layers.clone() {
        if (pass.abort)() {
            return Ok(false);
        }
        layer(cpu, spec, index, if index + 1 == stack.layers.end { wanted } else { Wanted::Everything })?;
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
        cpu.linear(result, &[(&head.linear, Reg::Logits)])?;
        if let Some(cap) = head.softcap {
            cpu.update(Reg::Logits, |_, row| hearth_cpu::softcap(row, cap));
        }
        out.copy_from_slice(cpu.values(Reg::Logits));
    }
    Ok(true)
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
