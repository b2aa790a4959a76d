//! What a model would take on a GPU. Real contexts and `hearth plan` both place by these numbers.

use super::Capacity;
use crate::model::spec::{Attention, Block, DenseFfn, Ffn, Layer, Linear, Mixer, Norm};
use crate::model::{Model, Spec, Vector, Weight};
use crate::placement::{Footprint, GUESSED_DENSITY, LayerFootprint, guess_heat};
use crate::profile;

/// Needs no device, and none of the model's weights.
pub fn footprint(model: &Model, spec: &Spec, capacity: &Capacity) -> Footprint {
    let mut layers: Vec<_> = spec.layers.iter().map(layer).collect();
    for cache in &spec.caches {
        layers[cache.layer].kv_bytes += capacity.row_bytes(cache) as u64 * capacity.kv_shape(cache).cells as u64;
    }
    let last_norm = spec.decoder.as_ref().and_then(|stack| stack.norm.as_ref());
    let head_bytes = spec.head.as_ref().map_or(0, |head| linear(&head.linear)) + last_norm.map_or(0, norm);
    // Each token of a step has some residual streams, a value and a score for each neuron, and its logits.
    let values_per_token = 12 * spec.width + 2 * spec.widest.neurons + spec.vocab_size;
    let scratch_bytes = 4 * capacity.step_tokens as u64 * values_per_token as u64;

    let units: Vec<_> = layers.iter().map(LayerFootprint::units).collect();
    let mut footprint = Footprint { layers, head_bytes, scratch_bytes, profiled: false };
    footprint.set_heat(profile::load(model.files(), &units));
    footprint
}

fn layer(layer: &Layer) -> LayerFootprint {
    let mixer = match &layer.mixer.body {
        Mixer::Attention(body) => attention(body),
        Mixer::DeltaNet(net) => {
            [&net.input, &net.gate, &net.strength, &net.decay, &net.output].map(linear).iter().sum()
        }
    };
    let cross = layer.cross.as_ref().map_or(0, |block| norms(block) + attention(&block.body));
    let mut footprint = ffn(&layer.ffn.body);
    footprint.fixed_bytes += mixer + norms(&layer.mixer) + cross + norms(&layer.ffn);
    footprint
}

fn ffn(ffn: &Ffn) -> LayerFootprint {
    let dense = |ffn: &DenseFfn| ffn.linears().map(linear).sum::<u64>();
    let (fixed_bytes, unit_bytes, heat) = match ffn {
        Ffn::Dense(ffn) => (dense(ffn), 0, Vec::new()),
        Ffn::Sparse(ffn) => {
            let predictor = ffn.predictor.as_ref().map_or(0, |predictor| predictor.fc1.bytes() + predictor.fc2.bytes());
            let rows: usize = ffn.gate.iter().chain([&ffn.up, &ffn.down_t]).map(Weight::row_bytes).sum();
            let fixed = predictor as u64 + vector(&ffn.up_bias) + vector(&ffn.down_bias);
            (fixed, rows as u64, guess_heat(ffn.up.rows, GUESSED_DENSITY))
        }
        Ffn::Experts(ffn) => {
            let fixed = linear(&ffn.router) + ffn.shared.as_ref().map_or(0, |shared| dense(&shared.ffn));
            let density = ffn.used as f32 / ffn.experts.len() as f32;
            (fixed, ffn.experts.first().map_or(0, dense), guess_heat(ffn.experts.len(), density))
        }
    };
    LayerFootprint { fixed_bytes, kv_bytes: 0, unit_bytes, heat }
}

fn attention(attention: &Attention) -> u64 {
    let key_value = attention.key_value.iter().flat_map(|pair| [&pair.key, &pair.value]);
    key_value.chain([&attention.query, &attention.output]).map(linear).sum()
}

fn norms<B>(block: &Block<B>) -> u64 {
    [&block.input_norm, &block.output_norm, &block.residual_norm].into_iter().flatten().map(norm).sum()
}

fn norm(norm: &Norm) -> u64 {
    vector(&norm.weight) + vector(&norm.bias)
}

fn linear(linear: &Linear) -> u64 {
    linear.weight.bytes() as u64 + vector(&linear.bias)
}

fn vector(vector: &Option<Vector>) -> u64 {
    vector.as_ref().map_or(0, |values| size_of_val(&values[..]) as u64)
}
