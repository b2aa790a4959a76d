//! Products that leave the usual path: those that an observer watches, and those with thresholds.

use super::Cpu;
use crate::exec::{Observer, Reg};
use crate::model::spec::Linear;
use hearth_base::Result;
use std::sync::PoisonError;

impl Cpu<'_> {
    /// Calls `report` if the context has an observer.
    pub(super) fn observed(&self, report: impl FnOnce(&mut dyn Observer)) {
        if let Some(observer) = &self.host.observer {
            report(&mut *observer.lock().unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Whether these products need [`project_apart`](Self::project_apart).
    pub(super) fn is_special<'l>(&self, mut linears: impl Iterator<Item = &'l Linear>) -> bool {
        self.host.observer.is_some() || linears.any(|linear| linear.thresholded.is_some())
    }

    /// The products without their scales and biases, where an observer watches or some are stored by input.
    pub(super) fn project_apart(&mut self, src: Reg, targets: &[(&Linear, Reg)]) -> Result<()> {
        let moved = |index: usize| Some((&**targets[index].0.thresholded.as_ref()?, targets[index].1));
        let together = if self.host.observer.is_some() { 0 } else { targets.len() };
        match (together, [0, 1, 2].map(|index| (index < together).then(|| moved(index)).flatten())) {
            (2, [Some(a), Some(b), _]) => return self.multiply_thresholded(src, [a, b]),
            (3, [Some(a), Some(b), Some(c)]) => return self.multiply_thresholded(src, [a, b, c]),
            _ => {}
        }
        for (index, &(linear, dst)) in targets.iter().enumerate() {
            let mut src = src;
            if let Some(observer) = &self.host.observer {
                let [copy, input] = self.host.registers.many([Reg::Observed, src]);
                let rows = copy.shape(input.count, input.width)?;
                rows.copy_from_slice(input.values());
                observer.lock().unwrap_or_else(PoisonError::into_inner).input(self.team, &linear.weight, rows);
                src = Reg::Observed;
            }
            match moved(index) {
                Some(target) => self.multiply_thresholded(src, [target])?,
                None => self.multiply(src, [(linear, dst)]),
            }
        }
        Ok(())
    }
}
