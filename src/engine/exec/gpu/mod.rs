//! The last layers and the head on a GPU, with the CPU computing the neurons and experts that are not there.

mod adapters;
mod cache;
mod ffn;
mod hot;
mod layout;
mod link;
mod needs;
mod ops;
mod pass;
mod resident;
mod setup;
mod sparsified;
mod units;

pub use needs::Needs;
pub use setup::{Wishes, attach, footprint, has_gpu};

use crate::exec::Capacity;
use crate::model::Spec;
use crate::model::spec::Linear;
use crate::placement::Plan;
use adapters::DeviceAdapters;
use hearth_base::Result;
use hearth_gpu::{Buffer, Span};
use layout::{DeviceCache, Scratch};
use link::Link;
use resident::Resident;
use std::sync::Arc;

/// One context's share of a GPU.
pub struct Accelerator {
    workplace: Workplace,
    resident: Arc<Resident>,
    first_layer: usize,
    has_head: bool,
}

/// What a context has on the device for itself.
struct Workplace {
    /// First, so that it is dropped first: that waits for the work which uses the buffers.
    link: Link,
    scratch: Scratch,
    scratch_buffer: Buffer,
    /// One for each of the model's caches; `None` where the CPU keeps it.
    caches: Vec<Option<DeviceCache>>,
    cache_buffer: Option<Buffer>,
    step_tokens: usize,
    /// The present step's cosines and sines, for each of the model's ropes.
    angles: Vec<Span>,
    /// The products on the device that an adapter could change.
    linears: Vec<Linear>,
    adapters: DeviceAdapters,
}

impl Accelerator {
    /// `plan` says how much of what is resident this context uses.
    fn new(resident: Arc<Resident>, plan: &Plan, needs: &Needs, spec: &Spec, capacity: &Capacity) -> Result<Self> {
        let (device, layers) = (&resident.device, &needs.layers[plan.first_gpu_layer..]);
        let (scratch_buffer, scratch) =
            Buffer::carved(device, |carver| Scratch::lay_out(carver, &needs.widths, spec, capacity))?;
        let (mut caches, mut cache_buffer) = (vec![None; spec.caches.len()], None);
        let filled: Vec<usize> = layers.iter().filter_map(|layer| layer.cache).collect();
        if !filled.is_empty() {
            let (buffer, placed) = Buffer::carved(device, |carver| {
                Vec::from_iter(filled.iter().map(|&cache| DeviceCache::lay_out(carver, capacity, &spec.caches[cache])))
            })?;
            filled.iter().zip(placed).for_each(|(&index, cache)| caches[index] = Some(cache));
            cache_buffer = Some(buffer);
        }
        let parts = layers.iter().chain(plan.head_on_gpu.then_some(&needs.head));
        let workplace = Workplace {
            link: Link::new(device, &scratch)?,
            scratch,
            scratch_buffer,
            caches,
            cache_buffer,
            step_tokens: capacity.step_tokens,
            angles: Vec::new(),
            linears: parts.flat_map(|part| part.linears.iter().cloned()).collect(),
            adapters: DeviceAdapters::default(),
        };
        Ok(Self { workplace, resident, first_layer: plan.first_gpu_layer, has_head: plan.head_on_gpu })
    }

    /// This layer and all after it run here.
    pub fn first_layer(&self) -> usize {
        self.first_layer
    }

    pub fn has_head(&self) -> bool {
        self.has_head
    }

    /// What is on the device now, which rebalancing changes.
    pub fn plan(&self) -> Plan {
        let hot = |layer| if layer < self.first_layer { Vec::new() } else { self.resident.hot.current(layer) };
        let hot = (0..self.resident.plan.hot.len()).map(hot).collect();
        Plan { first_gpu_layer: self.first_layer, head_on_gpu: self.has_head, hot }
    }
}
