//! The operations that the forward pass is written in. Each device implements them.

use crate::adapter::Adapters;
use crate::model::Vector;
use crate::model::spec::{Attention, DeltaNet, DenseFfn, ExpertFfn, Gating, Linear, Norm, SparseFfn};
use hearth_base::Result;

/// A named matrix of activations with one row per token. An operation that writes one sets its shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reg {
    Residual,
    /// A block's input.
    Normed,
    /// A block's result.
    Out,
    /// The mixer's result, while a parallel FFN runs.
    Branch,
    Query,
    Key,
    Value,
    /// The heads' results.
    Mixed,
    Gate,
    Up,
    /// The router's scores.
    Routes,
    ExpertIn,
    ExpertOut,
    /// A row for each use of an expert.
    Routed,
    LayerInputs,
    LowRank,
    Delta,
    /// A copy of a product's input, which an observer may change.
    Observed,
    /// Short-lived.
    Spare,
    Logits,
}

impl Reg {
    pub const COUNT: usize = Self::Logits as usize + 1;
}

/// `len` values at `offset` of every run of `stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    pub offset: usize,
    pub len: usize,
    pub stride: usize,
}

/// `'a` is the lifetime of the step. `dst` and `src` differ unless an operation says otherwise.
pub trait Ops<'a> {
    fn adapters(&self) -> &'a Adapters;

    /// `dst` may be `src`.
    fn norm(&mut self, dst: Reg, src: Reg, norm: &Norm) -> Result<()>;

    /// Up to four products that share their input, each with its scale and bias but without adapters.
    fn project(&mut self, src: Reg, targets: &[(&Linear, Reg)]) -> Result<()>;

    /// `dst += factor * src`.
    fn add(&mut self, dst: Reg, src: Reg, factor: f32) -> Result<()>;

    /// `row = factor * row + offset` for every row.
    fn affine(&mut self, reg: Reg, factor: f32, offset: Option<&Vector>) -> Result<()>;

    fn columns(&mut self, dst: Reg, src: Reg, columns: Columns) -> Result<()>;

    /// Replaces `gate` by the neurons' values.
    fn activate(&mut self, gate: Reg, up: Option<Reg>, gating: Gating) -> Result<()>;

    /// `dst *= sigmoid(gate)`, where `gate` is as wide as `dst` or has one value per row. Overwrites `gate`.
    fn sigmoid_gate(&mut self, dst: Reg, gate: Reg) -> Result<()>;

    /// Drops every row that the step wants no result for.
    fn keep_outputs(&mut self, reg: Reg) -> Result<()>;

    /// Turns heads of `head_dim` by the step's rotation with this index.
    fn rope(&mut self, reg: Reg, rope: usize, head_dim: usize) -> Result<()>;

    /// Writes `Key` and `Value` to the step's cells.
    fn store(&mut self, cache: usize) -> Result<()>;

    /// From `Query` to `Mixed`.
    fn attend(&mut self, attention: &Attention) -> Result<()>;

    /// From the net's `input` in `Query`, `strength` in `Key` and `decay` in `Value`, to `Mixed`.
    fn delta_net(&mut self, layer: usize, net: &DeltaNet) -> Result<()>;

    /// Runs the FFN as fused steps and returns true, or does nothing if it has no such path for this one.
    fn fused_ffn(&mut self, dst: Reg, src: Reg, ffn: &DenseFfn) -> Result<bool>;

    /// The predictor reads `Residual`.
    fn sparse_ffn(&mut self, layer: usize, dst: Reg, src: Reg, ffn: &SparseFfn) -> Result<()>;

    /// The weighted sum of the experts that `Routes` chooses.
    fn experts(&mut self, layer: usize, dst: Reg, src: Reg, ffn: &ExpertFfn) -> Result<()>;

    /// [`project`](Self::project), with the adapters applied.
    fn linear(&mut self, src: Reg, targets: &[(&Linear, Reg)]) -> Result<()> {
        self.project(src, targets)?;
        for &(linear, dst) in targets {
            for (delta, strength) in self.adapters().deltas(linear) {
                self.project(src, &[(&delta.down, Reg::LowRank)])?;
                self.project(Reg::LowRank, &[(&delta.up, Reg::Delta)])?;
                self.add(dst, Reg::Delta, strength)?;
            }
        }
        Ok(())
    }

    /// Overwrites `Gate` and `Up`.
    fn dense_ffn(&mut self, dst: Reg, src: Reg, ffn: &DenseFfn) -> Result<()> {
        let adapted = ffn.linears().any(|linear| self.adapters().deltas(linear).next().is_some());
        if !adapted && self.fused_ffn(dst, src, ffn)? {
            return Ok(());
        }
        match &ffn.gate {
            Some(gate) => self.linear(src, &[(gate, Reg::Gate), (&ffn.up, Reg::Up)])?,
            None => self.linear(src, &[(&ffn.up, Reg::Gate)])?,
        }
        self.activate(Reg::Gate, ffn.gate.as_ref().map(|_| Reg::Up), ffn.gating)?;
        self.linear(Reg::Gate, &[(&ffn.down, dst)])
    }
}
