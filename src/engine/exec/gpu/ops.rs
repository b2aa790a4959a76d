//! The operations on the GPU. They only record work; the device starts at the next exchange or at the step's end.

use super::pass::{Gpu, Pending};
use crate::adapter::Adapters;
use crate::exec::{Columns, Ops, Reg};
use crate::model::Vector;
use crate::model::spec::{Attention, DeltaNet, DenseFfn, ExpertFfn, Gating, Linear, Norm, SparseFfn};
use hearth_base::Result;
use hearth_cpu::{NormKind, RopePairs};
use hearth_gpu::{CacheRows, Ending, Rotation, RowCopy, Target};

impl<'a> Ops<'a> for Gpu<'_, 'a> {
    fn adapters(&self) -> &'a Adapters {
        self.cpu.adapters()
    }

    fn norm(&mut self, dst: Reg, src: Reg, norm: &Norm) -> Result<()> {
        let input = self.rows(src);
        let out = self.shape(dst, input.count, input.width);
        // A norm into another register is a block's input, which products are about to read.
        let rounded = (dst != src && norm.width == input.width).then(|| self.round_as_written(dst)).flatten();
        let norm = hearth_gpu::Norm {
            width: norm.width,
            weight: self.vector(norm.weight.as_ref()),
            bias: self.vector(norm.bias.as_ref()),
            centre: norm.kind == NormKind::Layer,
            epsilon: norm.eps,
        };
        self.queue().normalize(norm, input.span, input.len() / norm.width, out, rounded);
        Ok(())
    }

    fn project(&mut self, src: Reg, targets: &[(&Linear, Reg)]) -> Result<()> {
        if targets.iter().any(|(linear, _)| linear.thresholded.is_some()) {
            for &(linear, dst) in targets {
                match &linear.thresholded {
                    Some(thresholded) => self.project_thresholded(dst, src, linear, thresholded),
                    None => self.project(src, &[(linear, dst)])?,
                }
            }
            return Ok(());
        }
        let input = self.input(src, targets.iter().any(|(linear, _)| linear.weight.dtype.block_len() > 1));
        for group in targets.chunks(3) {
            let ready = [0, 1, 2].map(|index| {
                let (linear, dst) = group[index.min(group.len() - 1)];
                let target =
                    Target::new(self.matrix(&linear.weight), self.shape(dst, input.tokens, linear.weight.rows));
                Target { bias: self.vector(linear.bias.as_ref()), scale: linear.scale, ..target }
            });
            match group.len() {
                1 => self.defer(Pending::Product(input, ready[0])),
                count => self.queue().multiply(input, &ready[..count]),
            }
        }
        Ok(())
    }

    fn linear(&mut self, src: Reg, targets: &[(&Linear, Reg)]) -> Result<()> {
        self.project(src, targets)?;
        for &(linear, dst) in targets {
            self.adapters()
                .deltas(linear)
                .try_for_each(|(delta, strength)| self.add_delta(dst, src, delta, strength))?;
        }
        Ok(())
    }

    fn add(&mut self, dst: Reg, src: Reg, factor: f32) -> Result<()> {
        let (out, addend) = (self.changed(dst), self.rows(src));
        let unfinished = match &mut self.pending {
            Some(Pending::Product(input, target)) if input.values != out.span => Some(target),
            Some(Pending::Transposed(_, _, target)) => Some(target),
            _ => None,
        };
        match unfinished.filter(|target| target.out == addend.span && factor == 1.0) {
            // The product adds itself to `dst`. The forward pass never reads `src` again; emptying it makes sure.
            Some(target) => {
                (target.out, target.ending) = (out.span, Ending::Add);
                self.queue();
                self.shape(src, 0, 0);
            }
            None => self.queue().add(out.span, addend.span, out.len(), factor),
        }
        Ok(())
    }

    fn affine(&mut self, reg: Reg, factor: f32, offset: Option<&Vector>) -> Result<()> {
        if factor == 1.0 && offset.is_none() {
            return Ok(());
        }
        let find = |vector: &Vector| self.resident.spans.get(&vector.id).copied().or(self.at.adapters.vector(vector));
        match offset.map(find) {
            Some(None) => self.on_cpu(&[reg], reg, |cpu| cpu.affine(reg, factor, offset)),
            found => {
                let rows = self.changed(reg);
                self.queue().affine(rows.span, rows.width, rows.count, factor, found.flatten());
                Ok(())
            }
        }
    }

    fn columns(&mut self, dst: Reg, src: Reg, Columns { offset, len, stride }: Columns) -> Result<()> {
        let input = self.rows(src);
        let out = self.shape(dst, input.count, input.width / stride * len);
        self.queue().copy_rows(input.span.skip(offset * 4), out, input.len() / stride, len, RowCopy::Strided(stride));
        Ok(())
    }

    fn activate(&mut self, gate: Reg, up: Option<Reg>, gating: Gating) -> Result<()> {
        let (gate, up) = (self.changed(gate), up.map(|up| self.rows(up).span));
        self.queue().activate(gate.span, up, gate.count, super::ffn::firing(gating, gate.width));
        Ok(())
    }

    fn sigmoid_gate(&mut self, dst: Reg, gate: Reg) -> Result<()> {
        let (out, gate) = (self.changed(dst), self.rows(gate));
        self.queue().sigmoid_gate(out.span, out.len(), gate.span, out.width / gate.width);
        Ok(())
    }

    fn keep_outputs(&mut self, reg: Reg) -> Result<()> {
        let (all, count, outputs) = (self.rows(reg), self.cpu.step.outputs.len(), self.tables.outputs);
        let (kept, out) = (self.shape(Reg::Delta, count, all.width), self.shape(reg, count, all.width));
        self.queue().copy_rows(all.span, kept, count, all.width, RowCopy::From(outputs));
        self.queue().copy_rows(kept, out, count, all.width, RowCopy::Strided(all.width));
        Ok(())
    }

    fn rope(&mut self, reg: Reg, rope: usize, head_size: usize) -> Result<()> {
        let (rows, table) = (self.changed(reg), &self.cpu.step.rotations[rope]);
        let halves = table.pairs == RopePairs::Halves;
        let rotation = Rotation { angles: self.at.angles[rope], head_size, pairs: table.len, halves };
        let tensor = (rows.span, rows.width / head_size);
        match self.pending.take_if(|held| matches!(held, Pending::Rope(other, ..) if *other == rotation)) {
            Some(Pending::Rope(_, tokens, first)) => self.queue().rotate(rotation, tokens, first, Some(tensor)),
            _ => self.defer(Pending::Rope(rotation, rows.count, tensor)),
        }
        Ok(())
    }

    fn store(&mut self, cache: usize) -> Result<()> {
        let cache = self.at.caches[cache].expect("a cache is where the layer that fills it is");
        let (keys, values, cells) = (self.changed(Reg::Key), self.changed(Reg::Value), self.tables.cells);
        let queue = self.queue();
        queue.hadamard(keys.span, keys.len(), cache.shape.key_rotation());
        queue.hadamard(values.span, values.len(), cache.shape.value_rotation());
        let values = CacheRows { cache: cache.values, new: values.span };
        queue.store_rows(CacheRows { cache: cache.keys, new: keys.span }, Some(values), cells, keys.count);
        Ok(())
    }

    fn attend(&mut self, attention: &Attention) -> Result<()> {
        // A layer may read a cache that an earlier one, on the CPU, fills.
        let Some(cache) = self.at.caches[attention.cache] else {
            return self.on_cpu(&[Reg::Query], Reg::Mixed, |cpu| cpu.attend(attention));
        };
        let (queries, (mask, cells)) = (self.changed(Reg::Query), self.tables.masks[attention.scope as usize]);
        let out = self.shape(Reg::Mixed, queries.count, attention.output.weight.cols);
        let is_final = cache.shape.value_rotation() == 1 && !attention.gated;
        let rounded = is_final.then(|| self.round_as_written(Reg::Mixed)).flatten();
        let job = hearth_gpu::Attention {
            queries: queries.span,
            keys: cache.keys,
            values: cache.values,
            heads: attention.heads,
            kv_heads: cache.shape.kv_heads,
            tokens: queries.count,
            cells,
            mask,
            scale: attention.scale,
            sinks: self.vector(attention.sinks.as_ref()),
        };
        let (scratch, queue) = (self.at.scratch.partial, self.queue());
        queue.hadamard(queries.span, queries.len(), cache.shape.key_rotation());
        queue.attend(job, scratch, out, rounded);
        queue.hadamard(out, out.bytes() / 4, cache.shape.value_rotation());
        Ok(())
    }

    fn delta_net(&mut self, layer: usize, net: &DeltaNet) -> Result<()> {
        self.on_cpu(&[Reg::Query, Reg::Key, Reg::Value], Reg::Mixed, |cpu| cpu.delta_net(layer, net))
    }

    fn fused_ffn(&mut self, dst: Reg, src: Reg, ffn: &DenseFfn) -> Result<bool> {
        self.run_fused_ffn(dst, src, ffn)
    }

    fn sparse_ffn(&mut self, layer: usize, dst: Reg, src: Reg, ffn: &SparseFfn) -> Result<()> {
        self.run_sparse_ffn(layer, dst, src, ffn)
    }

    fn experts(&mut self, layer: usize, dst: Reg, src: Reg, ffn: &ExpertFfn) -> Result<()> {
        self.run_experts(layer, dst, src, ffn)
    }
}
