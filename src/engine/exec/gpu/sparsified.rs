//! Products that are stored by input, and estimates, on the GPU. The head is always exact here.

use super::pass::Gpu;
use crate::exec::{Ops, Reg};
use crate::model::sparsified::{ByInput, Cheap, Estimate, Thresholded};
use crate::model::spec::Linear;
use hearth_base::Result;
use hearth_gpu::{ColumnTarget, DeviceColumns, Span};

impl Gpu<'_, '_> {
    /// The product with `matrix`, as far as `codes` holds it, into `dst`.
    pub(super) fn column_target(&mut self, dst: Reg, src: Reg, matrix: &ByInput, codes: Span) -> ColumnTarget {
        let ByInput { coding, outputs, .. } = *matrix;
        let headers = if coding.is_float() { Span::default() } else { self.span(matrix.headers.id) };
        let matrix = DeviceColumns { coding, inputs: matrix.inputs(), outputs, codes, headers, listed: None };
        ColumnTarget { matrix, cuts: None, bias: None, scale: 1.0, out: self.shape(dst, self.rows(src).count, outputs) }
    }

    pub(super) fn multiply_columns(&mut self, src: Reg, target: ColumnTarget) {
        let (input, scratch) = (self.input(src, false), self.at.scratch.partial);
        self.queue().multiply_columns(input, target, scratch);
    }

    pub(super) fn project_thresholded(&mut self, dst: Reg, src: Reg, linear: &Linear, thresholded: &Thresholded) {
        let Thresholded { matrix, centres, limits, at_rest } = thresholded;
        let cuts = self.cpu.step.generates.then(|| [centres, limits, at_rest].map(|vector| self.span(vector.id)));
        let target = self.column_target(dst, src, matrix, self.span(matrix.codes.id));
        let bias = self.vector(linear.bias.as_ref());
        self.multiply_columns(src, ColumnTarget { cuts, bias, scale: linear.scale, ..target });
    }

    /// Returns the scores, and the least that selects a neuron.
    pub(super) fn estimate(&mut self, src: Reg, estimate: &Estimate) -> Result<(Span, f32)> {
        match &estimate.copy {
            Cheap::LowBit(matrix) => {
                let target = self.column_target(Reg::Routes, src, matrix, self.span(matrix.codes.id));
                self.multiply_columns(src, ColumnTarget { bias: self.vector(Some(&estimate.bias)), ..target });
            }
            Cheap::LowRank(factors) => {
                self.project(src, &[(&factors[0], Reg::Spare)])?;
                let second = Linear { bias: Some(estimate.bias.clone()), ..factors[1].clone() };
                self.project(Reg::Spare, &[(&second, Reg::Routes)])?;
            }
        }
        Ok((self.rows(Reg::Routes).span, 0.0))
    }
}
