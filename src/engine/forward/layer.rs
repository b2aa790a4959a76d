//! One layer, for any architecture and any device.

use crate::exec::{Columns, Ops, Reg};
use crate::model::spec::*;
use hearth_base::Result;
use hearth_cpu::Activation;

/// Which of a layer's results are needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Everything,
    /// Only the step's outputs: other tokens are dropped once the mixer has seen them.
    Outputs,
    /// Only what the mixer remembers.
    Nothing,
}

/// Updates `Residual`.
pub fn layer<'a>(ops: &mut impl Ops<'a>, spec: &Spec, index: usize, wanted: Wanted) -> Result<()> {
    let layer = &spec.layers[index];
    let early_router = match &layer.ffn.body {
        Ffn::Experts(ffn) if matches!(ffn.router_input, RouterInput::LayerInput) => Some(&ffn.router),
        _ => None,
    };
    if let Some(router) = early_router {
        ops.linear(Reg::Residual, &[(router, Reg::Routes)])?;
    }

    let input = enter(ops, &layer.mixer)?;
    let mixed = if layer.parallel { Reg::Branch } else { Reg::Out };
    match &layer.mixer.body {
        Mixer::Attention(body) => attention(ops, mixed, input, body, body.key_value.as_ref())?,
        Mixer::DeltaNet(body) => delta_net(ops, index, mixed, input, body)?,
    }
    if wanted == Wanted::Nothing {
        return Ok(());
    }
    if !layer.parallel {
        leave(ops, &layer.mixer, mixed)?;
    }
    if let Some(cross) = &layer.cross {
        let input = enter(ops, cross)?;
        attention(ops, Reg::Out, input, &cross.body, None)?;
        leave(ops, cross, Reg::Out)?;
    }

    if wanted == Wanted::Outputs {
        let live = [
            (Reg::Residual, true),
            (Reg::Branch, layer.parallel),
            (Reg::Routes, early_router.is_some()),
            (Reg::LayerInputs, layer.layer_input.is_some()),
        ];
        live.into_iter().filter(|&(_, live)| live).try_for_each(|(reg, _)| ops.keep_outputs(reg))?;
    }

    let input = enter(ops, &layer.ffn)?;
    match &layer.ffn.body {
        Ffn::Dense(ffn) => ops.dense_ffn(Reg::Out, input, ffn)?,
        Ffn::Sparse(ffn) => ops.sparse_ffn(index, Reg::Out, input, ffn)?,
        Ffn::Experts(ffn) => experts(ops, index, input, ffn)?,
    }
    leave(ops, &layer.ffn, Reg::Out)?;
    if layer.parallel {
        leave(ops, &layer.mixer, mixed)?;
    }

    if let Some(block) = &layer.layer_input {
        let (input, len) = (enter(ops, block)?, block.body.gate.weight.rows);
        ops.linear(input, &[(&block.body.gate, Reg::Gate)])?;
        ops.columns(Reg::Up, Reg::LayerInputs, Columns { offset: index * len, len, stride: spec.layers.len() * len })?;
        ops.activate(Reg::Gate, Some(Reg::Up), Gating::Plain(Activation::Gelu))?;
        ops.linear(Reg::Gate, &[(&block.body.output, Reg::Out)])?;
        leave(ops, block, Reg::Out)?;
    }
    ops.affine(Reg::Residual, layer.output_scale, ops.adapters().control_vector(index))
}

/// The register that holds `Residual` after an optional norm.
pub fn normed<'a>(ops: &mut impl Ops<'a>, dst: Reg, norm: Option<&Norm>) -> Result<Reg> {
    norm.map_or(Ok(Reg::Residual), |norm| ops.norm(dst, Reg::Residual, norm).map(|()| dst))
}

pub fn norm_in_place<'a>(ops: &mut impl Ops<'a>, reg: Reg, norm: Option<&Norm>) -> Result<()> {
    norm.map_or(Ok(()), |norm| ops.norm(reg, reg, norm))
}

fn enter<'a, B>(ops: &mut impl Ops<'a>, block: &Block<B>) -> Result<Reg> {
    normed(ops, Reg::Normed, block.input_norm.as_ref())
}

fn leave<'a, B>(ops: &mut impl Ops<'a>, block: &Block<B>, result: Reg) -> Result<()> {
    norm_in_place(ops, result, block.output_norm.as_ref())?;
    ops.add(Reg::Residual, result, 1.0)?;
    norm_in_place(ops, Reg::Residual, block.residual_norm.as_ref())
}

/// With `key_value` the tokens are stored first; without, the cache already holds what they attend to.
fn attention<'a>(
    ops: &mut impl Ops<'a>,
    dst: Reg,
    src: Reg,
    body: &Attention,
    key_value: Option<&KeyValue>,
) -> Result<()> {
    let query = (&body.query, if body.gated { Reg::Spare } else { Reg::Query });
    match key_value {
        Some(KeyValue { key, value, .. }) => ops.linear(src, &[query, (key, Reg::Key), (value, Reg::Value)])?,
        None => ops.linear(src, &[query])?,
    }
    let len = body.key_dim;
    if body.gated {
        ops.columns(Reg::Query, Reg::Spare, Columns { offset: 0, len, stride: 2 * len })?;
        ops.columns(Reg::Gate, Reg::Spare, Columns { offset: len, len, stride: 2 * len })?;
    }
    norm_in_place(ops, Reg::Query, body.query_norm.as_ref())?;
    body.rope.map_or(Ok(()), |rope| ops.rope(Reg::Query, rope, len))?;
    if let Some(key_value) = key_value {
        norm_in_place(ops, Reg::Key, key_value.key_norm.as_ref())?;
        norm_in_place(ops, Reg::Value, key_value.value_norm.as_ref())?;
        body.rope.map_or(Ok(()), |rope| ops.rope(Reg::Key, rope, len))?;
        ops.store(body.cache)?;
    }
    ops.attend(body)?;
    if body.gated {
        ops.sigmoid_gate(Reg::Mixed, Reg::Gate)?;
    }
    ops.linear(Reg::Mixed, &[(&body.output, dst)])
}

fn delta_net<'a>(ops: &mut impl Ops<'a>, layer: usize, dst: Reg, src: Reg, net: &DeltaNet) -> Result<()> {
    ops.linear(
        src,
        &[(&net.input, Reg::Query), (&net.gate, Reg::Gate), (&net.strength, Reg::Key), (&net.decay, Reg::Value)],
    )?;
    ops.delta_net(layer, net)?;
    ops.norm(Reg::Mixed, Reg::Mixed, &net.norm)?;
    ops.activate(Reg::Gate, Some(Reg::Mixed), Gating::Plain(Activation::Silu))?;
    ops.linear(Reg::Gate, &[(&net.output, dst)])
}

/// Leaves the result in `Out`.
fn experts<'a>(ops: &mut impl Ops<'a>, layer: usize, input: Reg, ffn: &ExpertFfn) -> Result<()> {
    match &ffn.router_input {
        RouterInput::BlockInput => ops.linear(input, &[(&ffn.router, Reg::Routes)])?,
        RouterInput::LayerInput => {}
        RouterInput::Normed(norm) => {
            ops.norm(Reg::Spare, Reg::Residual, norm)?;
            ops.linear(Reg::Spare, &[(&ffn.router, Reg::Routes)])?;
        }
    }
    let own_input = if ffn.input_norm.is_some() { normed(ops, Reg::Spare, ffn.input_norm.as_ref())? } else { input };
    ops.experts(layer, Reg::Out, own_input, ffn)?;
    norm_in_place(ops, Reg::Out, ffn.output_norm.as_ref())?;

    let Some(shared) = &ffn.shared else { return Ok(()) };
    ops.dense_ffn(Reg::Spare, input, &shared.ffn)?;
    norm_in_place(ops, Reg::Spare, shared.output_norm.as_ref())?;
    if let Some(gate) = &shared.gate {
        ops.linear(input, &[(gate, Reg::Gate)])?;
        ops.sigmoid_gate(Reg::Spare, Reg::Gate)?;
    }
    ops.add(Reg::Out, Reg::Spare, 1.0)
}
