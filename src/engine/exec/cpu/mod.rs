//! The operations on the CPU.

mod apart;
mod cold;
mod delta_net;
mod ffn;
mod registers;
mod sparsified;

use super::{Columns, Observer, Ops, Reg, Step, Work};
use crate::adapter::Adapters;
use crate::model::Vector;
use crate::model::cold::Lease;
use crate::model::spec::{Attention, BIAS_REACH, DeltaNet, DenseFfn, ExpertFfn, Gating, Linear, Norm, SparseFfn};
use hearth_base::Result;
use hearth_base::sys::Buffer;
use hearth_base::sys::parts::Chunks;
use hearth_base::sys::pool::Team;
use hearth_cpu::{self as kernels, Attend, AttentionWorkspace, KvLayer, PositionBias, Product, Selection, Workspace};
use registers::{Registers, Rows};
use std::sync::{Arc, Mutex};

/// Values per task in the cheap element-wise operations: enough to outweigh handing the task to another thread.
const TASK_VALUES: usize = 16 << 10;

/// What the CPU keeps between steps.
pub struct Host {
    pub caches: Vec<KvLayer>,
    /// For each layer, every sequence's recurrent state.
    pub states: Vec<Buffer<f32>>,
    registers: Registers,
    pub products: Workspace,
    attention: AttentionWorkspace,
    selection: Selection,
    routes: Vec<ffn::Route>,
    /// For a model whose cold weights are on disk.
    pub cold: Option<Lease>,
    cold_scratch: cold::Scratch,
    sparsified: sparsified::Scratch,
    pub observer: Option<Arc<Mutex<dyn Observer>>>,
}

impl Host {
    pub fn new(caches: Vec<KvLayer>, states: Vec<Buffer<f32>>) -> Self {
        Self {
            caches,
            states,
            registers: Registers::default(),
            products: Workspace::default(),
            attention: AttentionWorkspace::default(),
            selection: Selection::default(),
            routes: Vec::new(),
            cold: None,
            cold_scratch: cold::Scratch::default(),
            sparsified: sparsified::Scratch::default(),
            observer: None,
        }
    }
}

/// The CPU during one step.
pub struct Cpu<'a> {
    team: &'a Team<'a>,
    host: &'a mut Host,
    pub step: &'a Step,
    adapters: &'a Adapters,
    pub work: Work,
}

impl<'a> Cpu<'a> {
    pub(super) fn new(team: &'a Team<'a>, host: &'a mut Host, step: &'a Step, adapters: &'a Adapters) -> Self {
        Self { team, host, step, adapters, work: Work { tokens: step.tokens() as u64, ..Work::default() } }
    }

    pub fn values(&self, reg: Reg) -> &[f32] {
        self.host.registers[reg].values()
    }

    /// A register's rows and their width.
    pub(super) fn shape(&self, reg: Reg) -> (usize, usize) {
        (self.host.registers[reg].count, self.host.registers[reg].width)
    }

    /// The neurons that the next [`run_selected`](Self::run_selected) computes.
    pub(super) fn selection(&mut self) -> &mut Selection {
        &mut self.host.selection
    }

    /// The experts that the next [`run_routed`](Self::run_routed) computes.
    pub(super) fn routes(&mut self) -> &mut Vec<ffn::Route> {
        &mut self.host.routes
    }

    /// Gives a register a shape, and calls `fill(index, row)` for each row.
    pub fn fill(
        &mut self,
        reg: Reg,
        count: usize,
        width: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        self.host.registers[reg].shape(count, width)?;
        self.update(reg, fill);
        Ok(())
    }

    /// Calls `update(index, row)` for each row of a register.
    pub fn update(&mut self, reg: Reg, update: impl Fn(usize, &mut [f32]) + Sync) {
        each_row(self.team, &mut self.host.registers[reg], update);
    }

    /// Calls `update(row of dst, row of src)` for each row.
    fn combine(&mut self, dst: Reg, src: Reg, update: impl Fn(&mut [f32], &[f32]) + Sync) {
        let [dst, src] = self.host.registers.many([dst, src]);
        each_row(self.team, dst, |index, row| update(row, src.row(index)));
    }

    /// Gives `dst` as many rows as `src`.
    fn shape_like(&mut self, dst: Reg, src: Reg, width: impl FnOnce(usize) -> usize) -> Result<()> {
        let [dst, src] = self.host.registers.many([dst, src]);
        dst.shape(src.count, width(src.width)).map(drop)
    }

    fn multiply<const N: usize>(&mut self, src: Reg, targets: [(&Linear, Reg); N]) {
        let registers = &mut self.host.registers;
        let input = std::mem::take(&mut registers[src]);
        let mut linears = targets.iter();
        let mut products = registers.many(targets.map(|(_, dst)| dst)).map(|out| {
            let weights = linears.next().expect("one matrix for each register").0.weight.matrix();
            Product { weights, out: out.values_mut() }
        });
        kernels::matmul(self.team, &mut self.host.products, input.values(), &mut products);
        registers[src] = input;
    }
}

fn each_row(team: &Team<'_>, rows: &mut Rows, task: impl Fn(usize, &mut [f32]) + Sync) {
    let width = rows.width.max(1);
    let per_task = TASK_VALUES.div_ceil(width);
    team.each(Chunks::new(rows.values_mut(), per_task * width), |index, chunk, _| {
        chunk.chunks_exact_mut(width).zip(index * per_task..).for_each(|(row, index)| task(index, row));
    });
}

impl<'a> Ops<'a> for Cpu<'a> {
    fn adapters(&self) -> &'a Adapters {
        self.adapters
    }

    fn norm(&mut self, dst: Reg, src: Reg, norm: &Norm) -> Result<()> {
        let apply = |row: &mut [f32]| {
            kernels::norm(norm.kind, row, norm.width, norm.weight.as_deref(), norm.bias.as_deref(), norm.eps);
        };
        if dst == src {
            self.update(dst, |_, row| apply(row));
        } else {
            self.shape_like(dst, src, |width| width)?;
            self.combine(dst, src, |row, source| {
                row.copy_from_slice(source);
                apply(row);
            });
        }
        Ok(())
    }

    fn project(&mut self, src: Reg, targets: &[(&Linear, Reg)]) -> Result<()> {
        for &(linear, dst) in targets {
            self.shape_like(dst, src, |_| linear.weight.rows)?;
            self.work.bytes += if linear.thresholded.is_none() { linear.weight.bytes() as u64 } else { 0 };
        }
        match *targets {
            _ if self.is_special(targets.iter().map(|target| target.0)) => self.project_apart(src, targets)?,
            [a] => self.multiply(src, [a]),
            [a, b] => self.multiply(src, [a, b]),
            [a, b, c] => self.multiply(src, [a, b, c]),
            [a, b, c, d] => self.multiply(src, [a, b, c, d]),
            _ => targets.iter().for_each(|&target| self.multiply(src, [target])),
        }
        targets.iter().try_for_each(|&(linear, dst)| self.affine(dst, linear.scale, linear.bias.as_ref()))
    }

    fn add(&mut self, dst: Reg, src: Reg, factor: f32) -> Result<()> {
        self.combine(dst, src, |row, source| kernels::add_scaled(row, source, factor));
        Ok(())
    }

    fn affine(&mut self, reg: Reg, factor: f32, offset: Option<&Vector>) -> Result<()> {
        if factor != 1.0 {
            self.update(reg, |_, row| kernels::scale(row, factor));
        }
        if let Some(offset) = offset {
            self.update(reg, |_, row| kernels::add(row, offset));
        }
        Ok(())
    }

    fn columns(&mut self, dst: Reg, src: Reg, Columns { offset, len, stride }: Columns) -> Result<()> {
        self.shape_like(dst, src, |width| width / stride * len)?;
        self.combine(dst, src, |row, source| {
            for (part, run) in row.chunks_exact_mut(len).zip(source.chunks_exact(stride)) {
                part.copy_from_slice(&run[offset..][..len]);
            }
        });
        Ok(())
    }

    fn activate(&mut self, gate: Reg, up: Option<Reg>, gating: Gating) -> Result<()> {
        match up {
            Some(up) => self.combine(gate, up, |gate, up| ffn::gate_neurons(gating, gate, up)),
            None => self.update(gate, |_, row| gating.activation().apply(row)),
        }
        Ok(())
    }

    fn sigmoid_gate(&mut self, dst: Reg, gate: Reg) -> Result<()> {
        self.update(gate, |_, row| kernels::sigmoid(row));
        self.combine(dst, gate, |row, gate| match *gate {
            [factor] => kernels::scale(row, factor),
            _ => kernels::mul(row, gate),
        });
        Ok(())
    }

    fn keep_outputs(&mut self, reg: Reg) -> Result<()> {
        self.host.registers[reg].keep(&self.step.outputs);
        Ok(())
    }

    fn rope(&mut self, reg: Reg, rope: usize, head_dim: usize) -> Result<()> {
        let rotation = &self.step.rotations[rope];
        self.update(reg, |token, row| {
            kernels::rope(row, head_dim, &rotation.table[token * rotation.len..][..rotation.len], rotation.pairs);
        });
        Ok(())
    }

    fn store(&mut self, cache: usize) -> Result<()> {
        let (keys, values) = (&self.host.registers[Reg::Key], &self.host.registers[Reg::Value]);
        for (token, &cell) in self.step.cells.iter().enumerate() {
            self.host.caches[cache].store(cell, keys.row(token), values.row(token));
        }
        Ok(())
    }

    fn attend(&mut self, attention: &Attention) -> Result<()> {
        let [out, query] = self.host.registers.many([Reg::Mixed, Reg::Query]);
        let (step, mask) = (self.step, self.step.mask(attention.scope));
        let bias = attention.position_bias.as_deref().map(|table| PositionBias {
            token_pos: &step.positions,
            cell_pos: &step.cell_positions,
            table,
            reach: BIAS_REACH,
        });
        let (heads, scale, sinks) = (attention.heads, attention.scale, attention.sinks.as_deref());
        let job = Attend { heads, scale, sinks, mask: &mask.bits, words: mask.words, bias };
        let (cache, out) = (&self.host.caches[attention.cache], out.shape(query.count, attention.output.weight.cols)?);
        kernels::attend(self.team, &mut self.host.attention, cache, &job, query.values(), out)
    }

    fn delta_net(&mut self, layer: usize, net: &DeltaNet) -> Result<()> {
        self.run_delta_net(layer, net)
    }

    fn fused_ffn(&mut self, dst: Reg, src: Reg, ffn: &DenseFfn) -> Result<bool> {
        self.run_fused_ffn(dst, src, ffn)
    }

    fn sparse_ffn(&mut self, layer: usize, dst: Reg, src: Reg, ffn: &SparseFfn) -> Result<()> {
        match &ffn.estimate {
            Some(estimate) => self.select_by_estimate(src, estimate)?,
            None => self.select_neurons(ffn),
        }
        self.observed(|observer| observer.neurons(self.team, layer, ffn, self.values(src), &self.host.selection));
        self.run_selected(dst, src, ffn)?;
        self.affine(dst, 1.0, ffn.down_bias.as_ref())
    }

    fn experts(&mut self, layer: usize, dst: Reg, src: Reg, ffn: &ExpertFfn) -> Result<()> {
        self.route(ffn)?;
        self.observed(|observer| self.host.routes.iter().for_each(|route| observer.expert(layer, route.expert)));
        self.run_routed(dst, src, ffn)
    }
}
