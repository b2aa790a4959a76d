//! From a batch's entries to the first residual. The tables are looked up on the host.

use super::layer::norm_in_place;
use crate::batch::{Entry, Input};
use crate::exec::{Cpu, Ops, Reg};
use crate::model::{Spec, Weight};
use hearth_base::Result;
use std::f32::consts::FRAC_1_SQRT_2;

/// Fills `Residual`, and `LayerInputs` if the model has them. `given` holds the embeddings that the caller passed.
pub fn embed(cpu: &mut Cpu<'_>, spec: &Spec, entries: &[Entry], given: &[f32]) -> Result<()> {
    let (embedding, count, width) = (&spec.embedding, entries.len(), spec.width);
    let look_up = |table: &Weight, token: i32, row: &mut [f32]| {
        table.read_row(token as usize, row);
        hearth_cpu::scale(row, embedding.scale);
    };
    cpu.fill(Reg::Residual, count, width, |index, row| match entries[index].input {
        Input::Token(token) => look_up(&embedding.tokens, token, row),
        Input::Embedding(start) => row.copy_from_slice(&given[start..][..width]),
    })?;
    for (delta, strength) in cpu.adapters().embedding_deltas() {
        cpu.fill(Reg::LowRank, count, delta.down.weight.cols, |index, row| match entries[index].input {
            Input::Token(token) => look_up(&delta.down.weight, token, row),
            Input::Embedding(_) => row.fill(0.0),
        })?;
        cpu.project(Reg::LowRank, &[(&delta.up, Reg::Delta)])?;
        cpu.add(Reg::Residual, Reg::Delta, strength)?;
    }
    if let Some((table, first)) = &embedding.positions {
        cpu.fill(Reg::Spare, count, width, |index, row| table.read_row(first + entries[index].pos as usize, row))?;
        cpu.add(Reg::Residual, Reg::Spare, 1.0)?;
    }
    cpu.affine(Reg::Residual, 1.0, embedding.offset.as_ref())?;
    norm_in_place(cpu, Reg::Residual, embedding.norm.as_ref())?;

    let Some(inputs) = &embedding.layer_inputs else { return Ok(()) };
    cpu.fill(Reg::Spare, count, inputs.table.cols, |index, row| match entries[index].input {
        Input::Token(token) => inputs.table.read_row(token as usize, row),
        // Row 0 is the padding token's.
        Input::Embedding(_) => inputs.table.read_row(0, row),
    })?;
    cpu.linear(Reg::Residual, &[(&inputs.projection, Reg::LayerInputs)])?;
    cpu.norm(Reg::LayerInputs, Reg::LayerInputs, &inputs.norm)?;
    cpu.add(Reg::LayerInputs, Reg::Spare, (inputs.norm.width as f32).sqrt())?;
    cpu.affine(Reg::LayerInputs, FRAC_1_SQRT_2, None)
}
