//! A model as plain data: everything that the one forward pass needs to know.

use super::sparsified::{ByInput, Estimate, Screen, Thresholded};
use super::{Vector, Weight};
pub use hearth_cpu::Gating;
use hearth_cpu::{NormKind, RopePairs};
use std::ops::Range;
use std::sync::Arc;

pub struct Spec {
    /// The width of the residual stream.
    pub width: usize,
    pub vocab_size: usize,
    /// The context that the model was trained on.
    pub context_length: usize,
    pub causal: bool,
    pub pooling: Pooling,
    /// How many positions an attention with [`Scope::Window`] looks back, its own included.
    pub window: Option<usize>,
    /// Layers with [`Scope::All`] stay causal when a caller turns causality off.
    pub always_causal: bool,
    pub embedding: Embedding,
    /// The encoder's layers, then the decoder's.
    pub layers: Vec<Layer>,
    /// Reads a whole batch at once and remembers nothing of it but its result.
    pub encoder: Option<Stack>,
    pub decoder: Option<Stack>,
    pub decoder_start: Option<crate::Token>,
    pub head: Option<Head>,
    /// Applied to the embeddings that the model outputs.
    pub projection: Option<Linear>,
    pub classifier: Option<Classifier>,
    /// The key-value caches that attentions name by index.
    pub caches: Vec<Cache>,
    /// The rotations that attentions name by index.
    pub ropes: Vec<Rope>,
    pub rope_training: RopeTraining,
    pub widest: Widest,
}

impl Spec {
    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer.body, Mixer::DeltaNet(_)))
    }

    /// Whether any FFN is stored neuron by neuron.
    pub fn is_sparse(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.ffn.body, Ffn::Sparse(_)))
    }

    /// The width of the embeddings that the model outputs.
    pub fn output_width(&self) -> usize {
        self.projection.as_ref().map_or(self.width, |projection| projection.weight.rows)
    }

    /// The first self-attention, which stands for all in a summary of the model.
    pub fn first_attention(&self) -> Option<&Attention> {
        self.layers.iter().find_map(|layer| layer.mixer.body.attention())
    }
}

/// The sizes that scratch space must allow for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Widest {
    /// The longest row of any matrix.
    pub input: usize,
    /// The most neurons in any FFN or predictor.
    pub neurons: usize,
}

/// How a sequence's embeddings become one vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    #[default]
    None,
    Mean,
    First,
    Last,
    /// The [`Classifier`]'s scores.
    Rank,
}

pub struct Stack {
    pub layers: Range<usize>,
    pub norm: Option<Norm>,
}

pub struct Embedding {
    pub tokens: Weight,
    /// Applies to tokens, not to embeddings that the caller passes in.
    pub scale: f32,
    /// A learned table, and the row of position 0.
    pub positions: Option<(Weight, usize)>,
    /// Added to every token.
    pub offset: Option<Vector>,
    pub norm: Option<Norm>,
    pub layer_inputs: Option<LayerInputs>,
}

/// A second embedding, of which every layer reads its own share: `(norm(projection x) + scaled table row) / sqrt 2`.
pub struct LayerInputs {
    pub table: Weight,
    pub projection: Linear,
    /// As wide as one layer's share.
    pub norm: Norm,
}

pub struct Head {
    pub linear: Linear,
    /// Logits become `cap * tanh(logit / cap)`.
    pub softcap: Option<f32>,
    pub screen: Option<Screen>,
}

/// Scores a pooled embedding.
pub struct Classifier {
    /// Followed by tanh.
    pub hidden: Option<Linear>,
    pub output: Option<Linear>,
    pub softmax: bool,
}

/// `scale * (weight x) + bias`.
#[derive(Clone)]
pub struct Linear {
    pub weight: Weight,
    pub scale: f32,
    pub bias: Option<Vector>,
    /// With this, the bytes of `weight` are not rows, and only this can read them.
    pub thresholded: Option<Arc<Thresholded>>,
}

impl From<Weight> for Linear {
    fn from(weight: Weight) -> Self {
        Self { weight, scale: 1.0, bias: None, thresholded: None }
    }
}

/// Normalises every run of `width` values, so the same type serves whole rows and single heads.
#[derive(Clone)]
pub struct Norm {
    pub kind: NormKind,
    pub width: usize,
    pub weight: Option<Vector>,
    pub bias: Option<Vector>,
    pub eps: f32,
}

pub struct Layer {
    pub mixer: Block<Mixer>,
    /// Attends to the encoder's result.
    pub cross: Option<Block<Attention>>,
    pub ffn: Block<Ffn>,
    /// Mixes in this layer's share of the [`LayerInputs`].
    pub layer_input: Option<Block<LayerInputGate>>,
    /// The FFN reads the layer's input, not the mixer's result.
    pub parallel: bool,
    pub output_scale: f32,
}

/// `residual = residual_norm(residual + output_norm(body(input_norm(residual))))`.
pub struct Block<B> {
    pub input_norm: Option<Norm>,
    pub body: B,
    pub output_norm: Option<Norm>,
    pub residual_norm: Option<Norm>,
}

/// The part of a layer that carries information between tokens.
pub enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

impl Mixer {
    pub fn attention(&self) -> Option<&Attention> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }
}

/// Which stored tokens an attention may see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    Window,
    /// The tokens of the last encoded batch.
    Encoded,
}

pub struct Attention {
    pub heads: usize,
    pub key_dim: usize,
    pub query: Linear,
    pub query_norm: Option<Norm>,
    /// Each head of `query` is followed by a gate for that head's result.
    pub gated: bool,
    /// `None` where the layer reads a cache that an earlier layer fills.
    pub key_value: Option<KeyValue>,
    pub output: Linear,
    pub cache: usize,
    pub scope: Scope,
    pub rope: Option<usize>,
    pub scale: f32,
    /// A score per head that takes part in the softmax but has no value.
    pub sinks: Option<Vector>,
    /// Scores by head and by distance, from `-BIAS_REACH` to `BIAS_REACH`.
    pub position_bias: Option<Vector>,
}

/// Tokens further apart than this share one position bias.
pub const BIAS_REACH: usize = 128;

pub struct KeyValue {
    pub key: Linear,
    pub value: Linear,
    pub key_norm: Option<Norm>,
    pub value_norm: Option<Norm>,
}

/// What a key-value cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// The context's sequences.
    Sequences,
    /// The last encoded batch, as the decoder reads it.
    Encoded,
    /// One encoder layer at a time.
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    /// The first layer that fills it.
    pub layer: usize,
    pub region: Region,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub rope: Option<usize>,
}

/// A gated delta-net: a short convolution, then per head a square state that is decayed, corrected and read.
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    /// Queries, keys and values, in that order.
    pub input: Linear,
    pub gate: Linear,
    /// Per head, through a sigmoid: how strongly the state is corrected.
    pub strength: Linear,
    /// Per head, through softplus and times `decay_rate`: the logarithm of what the state keeps.
    pub decay: Linear,
    pub decay_rate: Vector,
    /// One row of `input`'s width per tap, the oldest first.
    pub taps: Vector,
    pub norm: Norm,
    pub output: Linear,
}

impl DeltaNet {
    /// Values of the convolution's history.
    pub fn history_len(&self) -> usize {
        self.taps.len() - self.input.weight.rows
    }

    /// Values that one sequence remembers: the history, then the heads' states.
    pub fn state_len(&self) -> usize {
        self.history_len() + self.value_heads * self.head_dim * self.head_dim
    }
}

pub enum Ffn {
    Dense(Box<DenseFfn>),
    Sparse(Box<SparseFfn>),
    Experts(Box<ExpertFfn>),
}

pub struct DenseFfn {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub gating: Gating,
}

impl DenseFfn {
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

/// An FFN in which neuron `j` is row `j` of every matrix, so that idle neurons cost nothing.
pub struct SparseFfn {
    /// Without this or `estimate` every gate is computed, which is exact.
    pub predictor: Option<Predictor>,
    /// Selects the neurons whose estimate from the FFN's input is not negative.
    pub estimate: Option<Estimate>,
    pub gate: Option<Weight>,
    pub up: Weight,
    pub up_bias: Option<Vector>,
    pub down_t: Weight,
    /// With this, `down_t` is only its codes.
    pub moved_down: Option<ByInput>,
    pub down_bias: Option<Vector>,
    pub gating: Gating,
}

/// Selects neuron `j` when `(fc2 relu(fc1 r))[j] >= threshold`, where `r` is the residual before any norm.
pub struct Predictor {
    pub fc1: Weight,
    pub fc2: Weight,
    pub threshold: f32,
}

pub struct ExpertFfn {
    pub router: Linear,
    pub router_input: RouterInput,
    /// The chosen experts are weighted by the sigmoids of their scores, not by the exponentials. Weights sum to 1.
    pub sigmoid: bool,
    /// Experts per token.
    pub used: usize,
    pub experts: Vec<DenseFfn>,
    /// Gives the experts their own view of the residual, in place of the block's input.
    pub input_norm: Option<Norm>,
    pub output_norm: Option<Norm>,
    pub shared: Option<SharedExpert>,
}

pub enum RouterInput {
    BlockInput,
    /// The residual before the mixer.
    LayerInput,
    /// The residual, through a norm of the router's own.
    Normed(Norm),
}

/// An expert that every token uses.
pub struct SharedExpert {
    pub ffn: DenseFfn,
    /// One value per token, whose sigmoid weights the result.
    pub gate: Option<Linear>,
    pub output_norm: Option<Norm>,
}

/// `output(gelu(gate x) * share)`.
pub struct LayerInputGate {
    pub gate: Linear,
    pub output: Linear,
}

#[derive(Clone)]
pub struct Rope {
    pub pairs: RopePairs,
    /// How many of a head's values turn.
    pub dims: usize,
    pub base: f32,
    /// A fixed position scale. With `None`, the caller's options may change the scale and the base.
    pub fixed_scale: Option<f32>,
    /// Divisors of the frequencies, for contexts up to the original one and beyond it.
    pub short_factors: Option<Vector>,
    pub long_factors: Option<Vector>,
    /// Pairs per axis, where positions have time, height and width, interleaved. Text is the same on all three.
    pub sections: Option<[usize; 4]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeScaling {
    None,
    Linear,
    Yarn,
    LongRope,
}

/// The position scaling that the model was trained with.
#[derive(Clone, Copy, Debug)]
pub struct RopeTraining {
    pub scaling: RopeScaling,
    /// The factor on positions, 1 or less.
    pub scale: f32,
    pub magnitude: f32,
    pub original_context: usize,
}
