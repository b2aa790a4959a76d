//! The three kinds of FFN on the CPU.

use super::Cpu;
use crate::exec::{Ops, Reg};
use crate::model::Weight;
use crate::model::cold::ColdStore;
use crate::model::spec::{DenseFfn, ExpertFfn, Gating, SparseFfn};
use hearth_base::Result;
use hearth_base::quant::Matrix;
use hearth_cpu::{self as kernels, Activation, FfnWork};
use std::sync::Arc;

/// One token's use of one expert.
#[derive(Clone, Copy)]
pub struct Route {
    pub expert: usize,
    pub token: usize,
    pub weight: f32,
}

/// Replaces a row of gate products by the neurons' values.
pub fn gate_neurons(gating: Gating, gate: &mut [f32], up: &[f32]) {
    const SHARPNESS: f32 = 1.702;
    const LIMIT: f32 = 7.0;
    match gating {
        Gating::Plain(activation) => activation.apply_gated(gate, up),
        Gating::DoubleRelu => gate.iter_mut().zip(up).for_each(|(gate, up)| *gate = gate.max(0.0) * up.max(0.0)),
        Gating::ClampedSwiglu => {
            gate.iter_mut().for_each(|gate| *gate = gate.min(LIMIT) * SHARPNESS);
            Activation::Silu.apply(gate);
            gate.iter_mut().zip(up).for_each(|(gate, up)| *gate *= (up.clamp(-LIMIT, LIMIT) + 1.0) / SHARPNESS);
        }
    }
}

impl Cpu<'_> {
    fn count(&mut self, work: FfnWork) {
        self.work.neurons_computed += work.neurons;
        self.work.bytes += work.bytes;
    }

    pub(super) fn run_fused_ffn(&mut self, dst: Reg, src: Reg, ffn: &DenseFfn) -> Result<bool> {
        let neurons = (self.host.registers[src].count * ffn.up.weight.rows) as u64;
        self.work.neurons += neurons;
        let plain_gate =
            ffn.gate.as_ref().is_none_or(|gate| gate.scale == 1.0 && gate.bias.is_none() && ffn.up.bias.is_none());
        if !plain_gate || ffn.up.scale != 1.0 || ffn.gating == Gating::ClampedSwiglu || self.is_special(ffn.linears()) {
            self.work.neurons_computed += neurons;
            return Ok(false);
        }
        let neurons = kernels::Neurons {
            gate: ffn.gate.as_ref().map(|gate| gate.weight.matrix()),
            up: ffn.up.weight.matrix(),
            up_bias: ffn.up.bias.as_deref(),
            activation: ffn.gating.activation(),
            relu_up: ffn.gating == Gating::DoubleRelu,
        };
        let job = kernels::DenseFfn { neurons, down: ffn.down.weight.matrix() };
        let [out, input] = self.host.registers.many([dst, src]);
        let out = out.shape(input.count, input.width)?;
        let work = kernels::dense_ffn(self.team, &mut self.host.products, &job, input.values(), out);
        self.count(work);
        self.affine(dst, ffn.down.scale, ffn.down.bias.as_ref()).map(|()| true)
    }

    /// Fills the selection: what the predictor expects to fire, or every neuron.
    pub(super) fn select_neurons(&mut self, ffn: &SparseFfn) {
        let residual = &self.host.registers[Reg::Residual];
        self.work.neurons += (residual.count * ffn.up.rows) as u64;
        let Some(predictor) = &ffn.predictor else {
            return self.host.selection.select_all(residual.count, ffn.up.rows);
        };
        let job = kernels::Predictor {
            fc1: predictor.fc1.matrix(),
            fc2: predictor.fc2.matrix(),
            threshold: predictor.threshold,
        };
        let work =
            kernels::predict(self.team, &mut self.host.products, &job, residual.values(), &mut self.host.selection);
        self.work.bytes += work.bytes;
    }

    /// The sum over the selected neurons, without the down bias.
    pub(in crate::exec) fn run_selected(&mut self, dst: Reg, src: Reg, ffn: &SparseFfn) -> Result<()> {
        match self.cold_store() {
            Some(store) => self.run_cold_neurons(&mut *store.lock()?, dst, src, ffn),
            None => self.run_neurons(
                dst,
                src,
                ffn,
                (ffn.gate.as_ref().map(Weight::matrix), ffn.up.matrix(), ffn.down_t.matrix()),
            ),
        }
    }

    fn cold_store(&self) -> Option<Arc<ColdStore>> {
        self.host.cold.as_ref().map(|lease| Arc::clone(&lease.store))
    }

    pub(super) fn run_neurons(
        &mut self,
        dst: Reg,
        src: Reg,
        ffn: &SparseFfn,
        (gate, up, down_t): (Option<Matrix<'_>>, Matrix<'_>, Matrix<'_>),
    ) -> Result<()> {
        let neurons = kernels::Neurons {
            gate,
            up,
            up_bias: ffn.up_bias.as_deref(),
            activation: ffn.gating.activation(),
            relu_up: ffn.gating == Gating::DoubleRelu,
        };
        let job = kernels::SparseFfn { neurons, down_t };
        if let Some(down) = &ffn.moved_down {
            return self.run_moved_neurons(dst, src, &job, down).map(|work| self.count(work));
        }
        let [out, input] = self.host.registers.many([dst, src]);
        let out = out.shape(input.count, input.width)?;
        let work =
            kernels::sparse_ffn(self.team, &mut self.host.products, &job, input.values(), &self.host.selection, out)?;
        self.count(work);
        Ok(())
    }

    /// Turns the scores in `Routes` into routes, grouped by expert.
    pub(in crate::exec) fn route(&mut self, ffn: &ExpertFfn) -> Result<()> {
        let (scores, routes) = (&self.host.registers[Reg::Routes], &mut self.host.routes);
        routes.clear();
        routes.try_reserve(scores.count * ffn.used + scores.width)?;
        for token in 0..scores.count {
            let start = routes.len();
            routes.extend(scores.row(token).iter().enumerate().map(|(expert, &weight)| Route {
                expert,
                token,
                weight,
            }));
            let best_first = |a: &Route, b: &Route| b.weight.total_cmp(&a.weight).then(a.expert.cmp(&b.expert));
            routes[start..].select_nth_unstable_by(ffn.used - 1, best_first);
            routes.truncate(start + ffn.used);
            let chosen = &mut routes[start..];
            let best = chosen.iter().fold(f32::MIN, |best, route| best.max(route.weight));
            for Route { weight, .. } in &mut *chosen {
                *weight = if ffn.sigmoid { 1.0 / (1.0 + (-*weight).exp()) } else { (*weight - best).exp() };
            }
            let total = chosen.iter().map(|route| route.weight).sum::<f32>().max(f32::MIN_POSITIVE);
            chosen.iter_mut().for_each(|route| route.weight /= total);
        }
        routes.sort_unstable_by_key(|route| (route.expert, route.token));
        Ok(())
    }

    /// Runs each routed expert once, on all of its tokens.
    pub(in crate::exec) fn run_routed(&mut self, dst: Reg, src: Reg, ffn: &ExpertFfn) -> Result<()> {
        let [out, input] = self.host.registers.many([dst, src]);
        out.shape(input.count, input.width)?.fill(0.0);
        let (tokens, dense) = (input.count, self.work.neurons);
        let routes = std::mem::take(&mut self.host.routes);
        match self.cold_store() {
            Some(store) => self.run_cold_experts(&mut *store.lock()?, dst, src, ffn, &routes)?,
            None => {
                for group in routes.chunk_by(|a, b| a.expert == b.expert) {
                    self.run_expert(src, &ffn.experts[group[0].expert], group)?;
                    self.add_routed(dst, Reg::ExpertOut, group);
                }
            }
        }
        self.host.routes = routes;
        self.work.neurons = dense + (tokens * ffn.experts.len() * ffn.experts[0].up.weight.rows) as u64;
        Ok(())
    }

    /// Leaves a row for each of the expert's `routes` in `ExpertOut`.
    pub(super) fn run_expert(&mut self, src: Reg, expert: &DenseFfn, routes: &[Route]) -> Result<()> {
        let [gathered, input] = self.host.registers.many([Reg::ExpertIn, src]);
        let rows = gathered.shape(routes.len(), input.width)?.chunks_exact_mut(input.width);
        rows.zip(routes).for_each(|(row, route)| row.copy_from_slice(input.row(route.token)));
        self.dense_ffn(Reg::ExpertOut, Reg::ExpertIn, expert)
    }

    /// Adds each route's row of `results` to its token, by its weight.
    pub(super) fn add_routed(&mut self, dst: Reg, results: Reg, routes: &[Route]) {
        let [out, results] = self.host.registers.many([dst, results]);
        for (index, route) in routes.iter().enumerate() {
            kernels::add_scaled(out.row_mut(route.token), results.row(index), route.weight);
        }
    }
}
