//! Products that are stored by input, estimates, and the screened head, on the CPU.

use super::Cpu;
use crate::exec::{Ops, Reg};
use crate::model::sparsified::{ByInput, Cheap, Estimate, Thresholded};
use crate::model::spec::Head;
use hearth_base::Result;
use hearth_base::quant::columns::Columns;
use hearth_cpu::{self as kernels, ColumnProduct, ColumnWorkspace, Cuts, FfnWork, Shortlist};

/// With fewer tokens than this, each reads only its own neurons' rows of a `down` matrix.
const LEAST_BATCH: usize = 4;

/// What the CPU keeps between steps for a sparsified model.
#[derive(Default)]
pub struct Scratch {
    products: ColumnWorkspace,
    shortlist: Shortlist,
}

impl Cpu<'_> {
    pub(super) fn multiply_thresholded<const N: usize>(
        &mut self,
        src: Reg,
        targets: [(&Thresholded, Reg); N],
    ) -> Result<()> {
        let generates = self.step.generates;
        self.multiply_columns(
            src,
            targets.map(|(Thresholded { matrix, centres, limits, at_rest }, dst)| {
                (matrix, generates.then(|| Cuts { centres, limits, at_rest }), dst)
            }),
        )
    }

    fn multiply_columns<const N: usize>(
        &mut self,
        src: Reg,
        targets: [(&ByInput, Option<Cuts<'_>>, Reg); N],
    ) -> Result<()> {
        targets.iter().try_for_each(|&(matrix, _, dst)| self.shape_like(dst, src, |_| matrix.outputs))?;
        let (registers, workspace) = (&mut self.host.registers, &mut self.host.sparsified.products);
        workspace.reserve(registers[src].values().len())?;
        let (input, mut each) = (std::mem::take(&mut registers[src]), targets.iter());
        let mut products = registers.many(targets.map(|(_, _, dst)| dst)).map(|out| {
            let &(matrix, cuts, _) = each.next().expect("one matrix for each register");
            ColumnProduct { matrix: matrix.columns(), cuts, out: out.values_mut() }
        });
        self.work.bytes += kernels::multiply_columns(self.team, workspace, input.values(), &mut products);
        registers[src] = input;
        Ok(())
    }

    /// Overwrites `Spare`. A row of `dst` is padded as the estimate's outputs are.
    fn estimate(&mut self, dst: Reg, src: Reg, estimate: &Estimate) -> Result<()> {
        match &estimate.copy {
            Cheap::LowBit(matrix) => self.multiply_columns(src, [(matrix, None, dst)])?,
            Cheap::LowRank(factors) => {
                self.project(src, &[(&factors[0], Reg::Spare)])?;
                self.project(Reg::Spare, &[(&factors[1], dst)])?;
            }
        }
        self.update(dst, |_, row| kernels::add(&mut row[..estimate.bias.len()], &estimate.bias));
        Ok(())
    }

    /// Selects the neurons whose estimate is not negative.
    pub(super) fn select_by_estimate(&mut self, src: Reg, estimate: &Estimate) -> Result<()> {
        self.estimate(Reg::Routes, src, estimate)?;
        let scores = &self.host.registers[Reg::Routes];
        kernels::select_by_score(scores.values(), scores.width, &mut self.host.selection);
        self.work.neurons += scores.values().len() as u64;
        Ok(())
    }

    /// The sum over the selected neurons, where `job.down_t` holds the codes of `down`. Overwrites `Gate`.
    pub(super) fn run_moved_neurons(
        &mut self,
        dst: Reg,
        src: Reg,
        job: &kernels::SparseFfn<'_>,
        down: &ByInput,
    ) -> Result<FfnWork> {
        let (team, host) = (self.team, &mut *self.host);
        let [out, hidden, input] = host.registers.many([dst, Reg::Gate, src]);
        let (out, hidden) = (out.shape(input.count, input.width)?, hidden.shape(input.count, down.inputs())?);
        let mut work =
            kernels::sparse_hidden(team, &mut host.products, &job.neurons, input.values(), &host.selection, hidden);
        let (matrix, workspace) = (Columns { codes: job.down_t.data, ..down.columns() }, &mut host.sparsified.products);
        workspace.reserve(hidden.len())?;
        let step = if input.count < LEAST_BATCH { 1 } else { input.count };
        for (hidden, out) in hidden.chunks(step * matrix.inputs).zip(out.chunks_mut(step * matrix.outputs)) {
            work.bytes +=
                kernels::multiply_columns(team, workspace, hidden, &mut [ColumnProduct { matrix, cuts: None, out }]);
        }
        Ok(work)
    }

    /// From `src` to `Logits`, before any cap. A screen serves generation, unless an adapter changes the head.
    pub fn head(&mut self, src: Reg, head: &Head) -> Result<()> {
        let (linear, weights) = (&head.linear, head.linear.weight.matrix());
        let is_screened = self.step.generates && self.adapters.deltas(linear).next().is_none();
        let Some(screen) = head.screen.as_ref().filter(|_| is_screened) else {
            return self.linear(src, &[(linear, Reg::Logits)]);
        };
        self.shape_like(Reg::Out, src, |width| width)?;
        self.combine(Reg::Out, src, |scaled, input| {
            scaled.copy_from_slice(input);
            kernels::mul(scaled, &screen.gains);
        });
        self.estimate(Reg::Logits, Reg::Out, &screen.estimate)?;
        let (team, host) = (self.team, &mut *self.host);
        let [logits, exact, input] = host.registers.many([Reg::Logits, Reg::Spare, src]);
        let (logits, exact) = (logits.shape(1, weights.rows)?, exact.shape(1, weights.rows)?);
        let common = kernels::dot(input.values(), &screen.means);
        logits.iter_mut().for_each(|logit| *logit += common);
        let rows = host.sparsified.shortlist.of(logits, screen.shortlist);
        kernels::row_products(team, &mut host.products, weights, rows, input.values(), exact);
        rows.iter().zip(exact).for_each(|(&row, exact)| logits[row as usize] = *exact);
        self.work.bytes += (rows.len() * weights.row_bytes()) as u64;
        self.affine(Reg::Logits, linear.scale, linear.bias.as_ref())
    }
}
