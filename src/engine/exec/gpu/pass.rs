//! The GPU during one step: its registers, and values crossing between it and the CPU.

use super::hot::Hold;
use super::layout::padded_cells;
use super::resident::Resident;
use super::{Accelerator, Workplace};
use crate::exec::{Cpu, Ops, Reg};
use crate::model::spec::{Head, Scope};
use crate::model::{Vector, Weight, WeightId};
use hearth_base::{Result, ensure};
use hearth_gpu::{DeviceMatrix, FEW_TOKENS, Input, Queue, Rotation, Span, Target};
use std::cell::Cell;

#[derive(Clone, Copy, Default)]
pub(super) struct Rows {
    /// Exactly the values.
    pub span: Span,
    pub count: usize,
    pub width: usize,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.count * self.width
    }
}

/// An operation that is held back, because the next one can often be folded into it.
pub(super) enum Pending {
    Product(Input, Target),
    /// The hidden values and the number of tokens.
    Transposed(Span, usize, Target),
    /// With the tokens, and the tensor and its heads.
    Rope(Rotation, usize, (Span, usize)),
}

/// Where the step's tables are.
#[derive(Default)]
pub(super) struct StepTables {
    pub cells: Span,
    pub outputs: Span,
    /// For [`Scope::All`] and [`Scope::Window`]: the mask, and the cells that it covers.
    pub masks: [(Span, usize); 2],
}

pub struct Gpu<'g, 'a> {
    pub(super) cpu: &'g mut Cpu<'a>,
    pub(super) at: &'g mut Workplace,
    pub(super) resident: &'g Resident,
    pub(super) hold: Hold<'g>,
    pub(super) tables: StepTables,
    pub(super) pending: Option<Pending>,
    /// The expert being run, as its layer, its number and its slot.
    pub(super) expert: Option<(usize, usize, usize)>,
    registers: [Rows; Reg::COUNT],
    /// The registers that the two rounded activations were made from.
    rounded: [Option<Reg>; 2],
    is_finished: bool,
    _only_step: OnlyStep,
}

thread_local!(static IN_STEP: Cell<bool> = const { Cell::new(false) });

/// A second step on one thread, begun by a callback of the first, could wait for ever for the first one's [`Hold`].
struct OnlyStep;

impl OnlyStep {
    fn begin() -> Result<Self> {
        ensure!(!IN_STEP.replace(true), "a callback cannot decode on a GPU while another decode on one waits for it");
        Ok(Self)
    }
}

impl Drop for OnlyStep {
    fn drop(&mut self) {
        IN_STEP.set(false);
    }
}

impl Accelerator {
    /// Takes a step over from the CPU, which has run the layers before [`first_layer`](Self::first_layer).
    pub fn begin<'g, 'a>(&'g mut self, cpu: &'g mut Cpu<'a>) -> Result<Gpu<'g, 'a>> {
        hearth_gpu::check_process()?;
        let only_step = OnlyStep::begin()?;
        let (at, resident) = (&mut self.workplace, &*self.resident);
        let has_layers = self.first_layer < resident.plan.hot.len();
        at.adapters.update(cpu.adapters(), &at.linears, at.step_tokens, &mut at.link.queue);
        let hold = resident.hot.hold(&mut at.link, at.scratch_buffer.span())?;
        let (tables, registers, rounded) = Default::default();
        let mut gpu = Gpu {
            cpu,
            at,
            resident,
            hold,
            tables,
            pending: None,
            expert: None,
            registers,
            rounded,
            is_finished: false,
            _only_step: only_step,
        };
        gpu.expect_repeats(true);
        if has_layers {
            gpu.send_tables()?;
        }
        let has_inputs = has_layers && gpu.at.scratch.registers[Reg::LayerInputs as usize].bytes() > 0;
        let inputs = [(Reg::Residual, Reg::Residual), (Reg::LayerInputs, Reg::LayerInputs)];
        gpu.send(&inputs[..1 + usize::from(has_inputs)])?;
        Ok(gpu)
    }
}

impl<'a> Gpu<'_, 'a> {
    /// Ends the step, leaving these registers with the CPU.
    pub fn hand_back(mut self, registers: &[Reg]) -> Result<()> {
        self.request(registers, 0)?;
        self.finish()?;
        self.receive(registers)
    }

    /// Ends the step with the logits of the rows in `src`.
    pub fn logits(mut self, src: Reg, head: &Head, out: &mut [f32]) -> Result<()> {
        let (all, at_once) = (self.rows(src), self.at.scratch.logit_rows);
        for (index, out) in out.chunks_mut(at_once * head.linear.weight.rows).enumerate() {
            if all.count > at_once {
                let (first, count) = (index * at_once, at_once.min(all.count - index * at_once));
                self.changed(src);
                self.registers[src as usize] =
                    Rows { span: all.span.part(first * all.width * 4, count * all.width * 4), count, ..all };
            }
            self.linear(src, &[(&head.linear, Reg::Logits)])?;
            let logits = self.rows(Reg::Logits);
            if let Some(cap) = head.softcap {
                self.queue().soft_cap(logits.span, logits.len(), cap);
            }
            self.request(&[Reg::Logits], 0)?;
            self.at.link.queue.finish()?;
            out.copy_from_slice(&self.at.link.queue.host(self.at.link.to_host)?[..logits.len()]);
        }
        self.hold.confirm();
        self.is_finished = true;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.queue().finish()?;
        self.hold.confirm();
        self.is_finished = true;
        Ok(())
    }

    /// Only generation repeats its steps, so only it is worth a graph.
    pub(super) fn expect_repeats(&mut self, repeats: bool) {
        self.at.link.queue.expect_repeats(repeats && self.cpu.step.tokens() <= FEW_TOKENS);
    }

    /// The queue, with nothing held back.
    pub(super) fn queue(&mut self) -> &mut Queue {
        let queue = &mut self.at.link.queue;
        match self.pending.take() {
            Some(Pending::Product(input, target)) => queue.multiply(input, &[target]),
            Some(Pending::Transposed(hidden, tokens, target)) => {
                queue.multiply_transposed(hidden, tokens, target, self.at.scratch.partial);
            }
            Some(Pending::Rope(rotation, tokens, tensor)) => queue.rotate(rotation, tokens, tensor, None),
            None => {}
        }
        queue
    }

    pub(super) fn defer(&mut self, operation: Pending) {
        self.queue();
        self.pending = Some(operation);
    }

    pub(super) fn rows(&self, reg: Reg) -> Rows {
        self.registers[reg as usize]
    }

    /// A register that is about to be changed in place.
    pub(super) fn changed(&mut self, reg: Reg) -> Rows {
        self.rounded = self.rounded.map(|source| source.filter(|&source| source != reg));
        self.rows(reg)
    }

    /// A register that is about to be overwritten.
    pub(super) fn shape(&mut self, reg: Reg, count: usize, width: usize) -> Span {
        let span = self.at.scratch.registers[reg as usize].part(0, count * width * 4);
        self.registers[reg as usize] = Rows { span, count, width };
        self.changed(reg).span
    }

    /// Room for the rounded form of a register, for a kernel that can make it along the way, if any matrix wants it.
    pub(super) fn round_as_written(&mut self, reg: Reg) -> Option<Span> {
        let (rows, room) = (self.rows(reg), self.at.scratch.rounded[0]);
        let is_useful = rows.width.is_multiple_of(32) && hearth_gpu::codes_bytes(rows.len()) <= room.bytes();
        is_useful.then(|| self.rounded[0] = Some(reg)).map(|()| room)
    }

    /// A register as the input of a product, rounded if `quantized` weights are to read it.
    pub(super) fn input(&mut self, reg: Reg, quantized: bool) -> Input {
        let (rows, rooms) = (self.rows(reg), self.at.scratch.rounded);
        if quantized && !self.rounded.contains(&Some(reg)) {
            self.queue().quantize(rows.span, rows.len(), rooms[1]);
            self.rounded[1] = Some(reg);
        }
        let codes = self.rounded.iter().position(|&source| source == Some(reg)).map(|index| rooms[index]);
        Input { values: rows.span, codes, width: rows.width, tokens: rows.count }
    }

    pub(super) fn span(&self, id: WeightId) -> Span {
        let in_slot = self.expert.and_then(|(layer, expert, slot)| {
            let layer = &self.resident.hot.layers[layer];
            let (bank, span) =
                layer.units.banks.iter().zip(&layer.banks).find(|(bank, _)| bank.id(expert) == Some(id))?;
            Some(span.part(slot * bank.unit_bytes(), bank.unit_bytes()))
        });
        in_slot.unwrap_or_else(|| *self.resident.spans.get(&id).expect("the dry run saw every weight"))
    }

    pub(super) fn matrix(&self, weight: &Weight) -> DeviceMatrix {
        DeviceMatrix { span: self.span(weight.id), dtype: weight.dtype, rows: weight.rows, cols: weight.cols }
    }

    pub(super) fn vector(&self, vector: Option<&Vector>) -> Option<Span> {
        vector.map(|vector| self.span(vector.id))
    }

    fn send_tables(&mut self) -> Result<()> {
        let (step, at) = (self.cpu.step, &mut *self.at);
        self.tables = at.link.tables.send(&mut at.link.queue, |packer| {
            at.angles.clear();
            at.angles.extend(step.rotations.iter().map(|rotation| packer.values(rotation.table.iter().copied())));
            let masks = [Scope::All, Scope::Window].map(|scope| {
                let mask = step.mask(scope);
                let cells = padded_cells(mask.words * 64);
                let (span, room) = packer.room::<u64>(step.tokens() * cells / 64);
                room.fill(0);
                for token in 0..step.tokens() {
                    room[token * cells / 64..][..mask.words]
                        .copy_from_slice(&mask.bits[token * mask.words..][..mask.words]);
                }
                (span, cells)
            });
            let cells = packer.indices(step.cells.iter().copied());
            StepTables { cells, outputs: packer.indices(step.outputs.iter().copied()), masks }
        })?;
        Ok(())
    }

    /// Copies each `(from, to)` from a register of the CPU to one of the GPU.
    pub(super) fn send(&mut self, registers: &[(Reg, Reg)]) -> Result<()> {
        let (area, mut offset) = (self.at.link.to_device, 0);
        let total = registers.iter().map(|&(from, _)| size_of_val(self.cpu.values(from))).sum();
        self.queue().grow(area, total)?;
        let mut room = self.at.link.queue.host::<f32>(area)?;
        for &(from, _) in registers {
            let (place, rest) = room.split_at_mut(self.cpu.values(from).len());
            place.copy_from_slice(self.cpu.values(from));
            room = rest;
        }
        for &(from, to) in registers {
            let (count, width) = self.cpu.shape(from);
            let span = self.shape(to, count, width);
            self.at.link.queue.send(area, offset, span);
            offset += span.bytes();
        }
        Ok(())
    }

    /// Starts copying registers to the host, and returns where `extra` more bytes can follow them.
    pub(super) fn request(&mut self, registers: &[Reg], extra: usize) -> Result<usize> {
        let (area, mut offset) = (self.at.link.to_host, 0);
        let end = registers.iter().map(|&reg| self.rows(reg).span.bytes()).sum::<usize>().next_multiple_of(8);
        self.queue().grow(area, end + extra)?;
        for &reg in registers {
            let span = self.rows(reg).span;
            self.at.link.queue.fetch(span, area, offset);
            offset += span.bytes();
        }
        Ok(end)
    }

    /// Puts what [`request`](Self::request) asked for in the CPU's registers, waiting if it may not have arrived.
    pub(super) fn receive(&mut self, registers: &[Reg]) -> Result<()> {
        let mut values = &*self.at.link.queue.host::<f32>(self.at.link.to_host)?;
        for &reg in registers {
            let Rows { count, width, .. } = self.registers[reg as usize];
            self.cpu.fill(reg, count, width, |index, row| row.copy_from_slice(&values[index * width..][..width]))?;
            values = &values[count * width..];
        }
        Ok(())
    }

    /// Has the CPU do something that the GPU cannot, at the cost of a wait.
    pub(super) fn on_cpu(
        &mut self,
        inputs: &[Reg],
        output: Reg,
        run: impl FnOnce(&mut Cpu<'a>) -> Result<()>,
    ) -> Result<()> {
        self.request(inputs, 0)?;
        self.receive(inputs)?;
        run(self.cpu)?;
        self.send(&[(output, output)])
    }
}

impl Drop for Gpu<'_, '_> {
    /// A step that failed or was aborted must leave nothing running on the slots that it held.
    fn drop(&mut self) {
        if !self.is_finished {
            self.at.link.queue.abandon();
        }
    }
}
