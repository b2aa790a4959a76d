//! A model's weights on the device. Its contexts share them.

use super::hot::{HotLayer, HotSets};
use super::needs::{Needs, Part};
use crate::model::WeightId;
use crate::placement::{Footprint, Plan};
use hearth_base::Result;
use hearth_base::sys::try_resize;
use hearth_gpu::{Buffer, Device, Queue, Span};
use std::collections::HashMap;
use std::sync::Arc;

/// Units are gathered from the file this much at a time, so that there is never a second copy of the weights.
const GATHER_BYTES: usize = 8 << 20;

pub(super) struct Resident {
    pub device: Arc<Device>,
    /// With the hot sets as they began.
    pub plan: Plan,
    /// Every matrix and vector but those in slots.
    pub spans: HashMap<WeightId, Span>,
    pub hot: HotSets,
    _buffers: Vec<Buffer>,
}

impl Resident {
    pub fn upload(device: &Arc<Device>, needs: &Needs, footprint: &Footprint, plan: Plan) -> Result<Self> {
        let mut loader =
            Loader { queue: Queue::new(device)?, buffers: Vec::new(), spans: HashMap::new(), gathered: Vec::new() };
        let mut layers = Vec::new();
        for (index, (part, hot)) in needs.layers.iter().zip(&plan.hot).enumerate() {
            layers.push(match index < plan.first_gpu_layer {
                true => HotLayer::default(),
                false => HotLayer { units: part.units.clone(), slots: hot.len(), banks: loader.load(part, hot)? },
            });
        }
        if plan.head_on_gpu {
            loader.load(&needs.head, &[])?;
        }
        let hot = HotSets::new(layers, footprint, &plan);
        Ok(Self { device: device.clone(), plan, spans: loader.spans, hot, _buffers: loader.buffers })
    }
}

struct Loader {
    queue: Queue,
    buffers: Vec<Buffer>,
    spans: HashMap<WeightId, Span>,
    gathered: Vec<u8>,
}

impl Loader {
    /// Uploads a part with these of its units, and returns its banks.
    fn load(&mut self, part: &Part, hot: &[u32]) -> Result<Vec<Span>> {
        let (buffer, spans) = Buffer::carved(self.queue.device(), |carver| part.lay_out(carver, hot.len()))?;
        self.buffers.push(buffer);
        let matrices = part.matrices.iter().map(|weight| weight.matrix().data);
        let vectors = part.vectors.iter().map(|vector| bytemuck::cast_slice(vector));
        matrices.chain(vectors).zip(&spans.fixed).try_for_each(|(data, &(_, span))| self.queue.write(span, data))?;
        self.spans.extend(spans.fixed);

        for (bank, span) in part.units.banks.iter().zip(&spans.banks) {
            let (unit_bytes, at_once) = (bank.unit_bytes(), GATHER_BYTES.div_ceil(bank.unit_bytes()));
            for (index, units) in hot.chunks(at_once).enumerate() {
                try_resize(&mut self.gathered, units.len() * unit_bytes, 0)?;
                bank.gather(units.iter().copied(), &mut self.gathered);
                self.queue.write(span.skip(index * at_once * unit_bytes), &self.gathered)?;
            }
        }
        Ok(spans.banks)
    }
}
