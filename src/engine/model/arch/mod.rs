//! The architectures, as data. Whatever a row does not mention follows from the tensors that a file has.
//!
//! A row also says which of a file's optional keys apply, since llama.cpp reads each only for some architectures.

mod missing;
mod table;

pub use table::ARCHITECTURES;

use super::spec::{Gating, Scoring};
use hearth_base::{Result, err};
use hearth_cpu::{NormKind, RopePairs};

#[derive(Clone, Copy)]
pub struct Architecture {
    /// As in `general.architecture`.
    pub name: &'static str,
    pub evidence: Evidence,
    pub family: Family,
    pub(super) stacks: Stacks,

    pub(super) norm: NormKind,
    /// Without this, the norms around blocks have no weights.
    pub(super) learned_norms: bool,
    /// Whether `attention.layer_norm_epsilon` may be missing, which means zero.
    pub(super) optional_epsilon: bool,
    /// The epsilon of the norms after a block's body, if it is not the file's.
    pub(super) output_epsilon: Option<f32>,
    /// The names of the norm before the FFN, and of the one after the last layer, if there is one.
    pub(super) ffn_norm: &'static str,
    pub(super) final_norm: Option<&'static str>,

    /// Token embeddings are multiplied by the square root of the width.
    pub(super) scaled_embedding: bool,
    pub(super) embedding_norm: EmbeddingNorm,
    /// An image's embedding has further slices, which are added after the first layers.
    pub(super) deepstack: bool,
    pub(super) multipliers: Multipliers,
    /// The default of `final_logit_softcapping`, where the key applies. Zero is no cap.
    pub(super) logit_cap: Option<f32>,

    pub(super) positions: Positions,
    pub(super) sections: Sections,
    pub(super) rope_layers: RopeLayers,
    pub(super) attention_scale: AttentionScale,
    pub(super) query_key_norm: QueryKeyNorm,
    pub(super) value_norm: bool,
    pub(super) attention_gate: GateSource,
    /// The default of `attn_logit_softcapping`, where the key applies.
    pub(super) score_cap: Option<f32>,
    pub(super) windows: Option<Windows>,

    pub(super) gate: Gate,
    pub(super) gating: Gating,
    pub(super) router: RouterKeys,
    /// Optional keys that apply to this architecture and have no field here, without the architecture's prefix.
    pub(super) keys: &'static [&'static str],
}

/// What an architecture's logits are compared with in the tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// llama.cpp's, on a model from its `test-llama-archs`.
    Generated,
    /// llama.cpp's, on a synthetic model that the tests write.
    Written,
    /// llama.cpp's, on a synthetic model that the tests write, as it drafts for a generated one of this architecture.
    Drafts(&'static str),
    /// llama.cpp's, on this released model.
    Released(&'static str),
    /// PowerInfer's, on a synthetic model.
    PowerInfer,
}

/// How a layer's blocks are wired. Each has a builder in `build/families.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Attention, then an FFN, each after a norm.
    Llama,
    /// Attention and the FFN both read the layer's input, unless the file says otherwise.
    Falcon,
    /// A norm before and after each block's body.
    Gemma,
    /// A norm only after each block's body.
    Olmo2,
    /// A layer may lack its attention or its FFN, or have one matrix in place of attention.
    Deci,
    /// Experts read the layer's input, beside attention and a dense FFN.
    Arctic,
    /// The router reads the layer's input, before attention.
    SmallThinker,
    /// Latent attention.
    DeepSeek2,
    /// Most layers have a gated delta-net in place of attention.
    Qwen35,
    /// Most layers have a short convolution in place of attention.
    Lfm2,
    /// Most layers have Mamba-2 in place of attention.
    GraniteHybrid,
    /// Each layer is one block: Mamba-2, attention or an FFN.
    NemotronH,
    /// As Qwen35, with gated hyper-connections, n-gram embeddings, and attention to the best pools of tokens.
    Qwen4,
    /// Kimi delta attention, or latent attention to the best pools of tokens, between mHC hyper-connections.
    Glm5,
    /// Compressed attention between mHC hyper-connections.
    DeepSeek4,
    /// A norm on the residual after each block.
    Bert,
    /// As Llama, with cross-attention in the decoder.
    T5,
}

impl Family {
    /// Whether its models keep a recurrent state beside their attention.
    pub fn is_hybrid(self) -> bool {
        use Family::*;
        matches!(self, Qwen35 | Lfm2 | GraniteHybrid | NemotronH | Qwen4 | Glm5 | DeepSeek4)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stacks {
    Decoder,
    Encoder,
    Both,
    /// A decoder that drafts for another model, from that model's token embeddings, hidden states and caches.
    Assistant,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum EmbeddingNorm {
    None,
    Learned,
    WithoutWeights,
}

/// Constant factors that a file gives in its keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Multipliers {
    None,
    /// Logits are multiplied by `logit_scale`.
    Logits,
    /// `embedding_scale` on the input and `residual_scale` on each block's result. Logits are divided by `logit_scale`.
    Granite,
    /// The same, with defaults that follow from the model's size.
    MiniCpm,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Positions {
    None,
    Rope(RopePairs),
    /// A table, in which position 0 has this row.
    Learned(usize),
    /// A learned score per head and bucket of distance.
    Relative,
}

/// M-RoPE, in which each pair of values turns with one of four position axes. Its pairs are always halves.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sections {
    None,
    /// The axes take turns from pair to pair.
    Interleaved,
    /// Each axis has a run of pairs.
    Chunked,
    /// The same, if the file has `rope.dimension_sections`.
    ChunkedIfGiven,
}

/// Which layers have RoPE.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RopeLayers {
    All,
    /// Those with a sliding window; all, in a model without one.
    Windowed,
    /// All but the last of every four.
    NotEveryFourth,
    /// In a model with a sliding window, all but the first of every four.
    NotEveryFirst,
    /// All, unless `rope.scaling.finetuned` is false.
    IfFinetuned,
    /// All in a model with this many layers, and otherwise none.
    IfLayers(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AttentionScale {
    One,
    /// `1 / sqrt(head size)`.
    HeadSize,
    /// The same, except `1 / sqrt(width / heads)` in a model with this many layers, which tells Gemma's 27B apart.
    HeadSizeUnlessLayers(usize),
    /// `1 / sqrt(rope.dimension_count)`.
    RopeSize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum QueryKeyNorm {
    None,
    /// Each head is normalised by itself, before RoPE.
    Head,
    /// The same, if the file has the tensors.
    HeadIfPresent,
    HeadAfterRope,
    /// All heads are normalised together.
    Whole,
}

/// Where the sigmoid gate on attention's result comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum GateSource {
    None,
    /// Each head of `attn_q` is followed by its gate.
    InQuery,
    /// The matrix `attn_gate`, with one output for each head or for each value.
    Separate,
}

/// Sliding-window attention.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    pub size: WindowSize,
    /// In each run of this many layers, one has full attention and the rest a window; with 0, all have a window. A
    /// file's `attention.sliding_window_pattern` overrides it.
    pub period: usize,
    /// The layer with full attention is the first of its run, not the last.
    pub full_layer_is_first: bool,
    pub rope: WindowRope,
    /// When a caller turns causal attention off, that applies only to the windowed layers.
    pub full_layers_stay_causal: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum WindowSize {
    /// `attention.sliding_window`. Without the key there are no windows.
    Key,
    KeyOr(usize),
    /// As `KeyOr(4096)` in a model with this many layers. Others have no windows.
    IfLayers(usize),
    /// This size if the file has the key, whatever it says, as in llama.cpp.
    Fixed(usize),
}

/// The RoPE of windowed layers. Except with `Same`, `rope.freq_base_swa` overrides its base and the caller cannot.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WindowRope {
    /// That of the other layers.
    Same,
    /// The model's base and scale.
    Inherited,
    /// The model's base, and a scale of 1.
    Unscaled,
    /// The same, and no factor on the rotated values either.
    Plain,
    /// A base of 10000, and a scale of 1.
    Local,
}

/// Where an FFN's gate is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gate {
    Absent,
    Separate,
    /// The first half of `ffn_up`.
    Fused,
    /// A file with a gate uses GELU in place of the row's gating.
    Optional,
}

/// The defaults of a router. The keys `expert_gating_func` and `expert_weights_norm` override them, where they apply.
#[derive(Clone, Copy)]
pub(super) struct RouterKeys {
    pub scoring: Scoring,
    pub normalises: bool,
    /// Experts are chosen by the router's logits, not by their scores.
    pub chooses_by_logits: bool,
}

impl Architecture {
    pub fn named(name: &str) -> Result<&'static Self> {
        ARCHITECTURES.iter().find(|arch| arch.name == name).ok_or_else(|| match missing::mechanism(name) {
            Some(mechanism) => err!("unsupported architecture '{name}': Hearth lacks {mechanism}"),
            None => err!(
                "unsupported architecture '{name:.60}': it is not among the {} in Hearth's table",
                ARCHITECTURES.len()
            ),
        })
    }
}
