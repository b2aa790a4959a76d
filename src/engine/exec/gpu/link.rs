//! A context's queue, and the pinned memory through which its host and device talk.

use super::layout::{Scratch, TABLE_ALIGNMENT};
use crate::exec::Reg;
use bytemuck::Pod;
use hearth_base::Result;
use hearth_gpu::{Device, Pinned, Queue, Span};
use std::sync::Arc;

/// There is an area for each purpose, because writing to one that a copy may be using means a wait.
pub(super) struct Link {
    pub queue: Queue,
    pub to_device: Pinned,
    pub to_host: Pinned,
    pub moves: Pinned,
    pub tables: Tables,
    pub routes: Tables,
}

impl Link {
    pub fn new(device: &Arc<Device>, scratch: &Scratch) -> Result<Self> {
        let mut queue = Queue::new(device)?;
        let bytes = |reg: Reg| scratch.registers[reg as usize].bytes();
        let exchange = bytes(Reg::Residual) + scratch.selection.bytes();
        Ok(Self {
            to_device: queue.pinned(bytes(Reg::Residual) + bytes(Reg::LayerInputs))?,
            to_host: queue.pinned(exchange.max(bytes(Reg::Logits)))?,
            moves: queue.pinned(64 << 10)?,
            tables: Tables { host: queue.pinned(scratch.tables.bytes())?, device: scratch.tables },
            routes: Tables { host: queue.pinned(scratch.routes.bytes())?, device: scratch.routes },
            queue,
        })
    }
}

/// Room on both sides for small tables, which cross in one copy.
#[derive(Clone, Copy)]
pub(super) struct Tables {
    host: Pinned,
    device: Span,
}

impl Tables {
    /// Sends whatever `fill` packs.
    pub fn send<R>(self, queue: &mut Queue, fill: impl FnOnce(&mut Packer<'_>) -> R) -> Result<R> {
        let mut packer = Packer { host: queue.host(self.host)?, device: self.device, used: 0 };
        let result = fill(&mut packer);
        let filled = self.device.part(0, packer.used);
        queue.send(self.host, 0, filled);
        Ok(result)
    }
}

pub(super) struct Packer<'a> {
    host: &'a mut [u8],
    device: Span,
    used: usize,
}

impl Packer<'_> {
    /// Room for `count` values: where they will be on the device, and where to write them now.
    pub fn room<T: Pod>(&mut self, count: usize) -> (Span, &mut [T]) {
        let (start, bytes) = (self.used.next_multiple_of(TABLE_ALIGNMENT), count * size_of::<T>());
        self.used = start + bytes;
        (self.device.part(start, bytes), bytemuck::cast_slice_mut(&mut self.host[start..self.used]))
    }

    pub fn values<T: Pod>(&mut self, values: impl ExactSizeIterator<Item = T>) -> Span {
        let (span, room) = self.room(values.len());
        room.iter_mut().zip(values).for_each(|(place, value)| *place = value);
        span
    }

    pub fn indices(&mut self, indices: impl ExactSizeIterator<Item = usize>) -> Span {
        self.values(indices.map(|index| index as u32))
    }
}
