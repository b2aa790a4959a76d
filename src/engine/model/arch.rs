//! The architectures, as data. Whatever a row does not mention follows from the tensors that a file has.

use super::spec::Gating;
use hearth_base::{Result, err};
use hearth_cpu::Activation::{Gelu, Relu, ReluSquared, Silu};
use hearth_cpu::{NormKind, RopePairs};

#[derive(Clone, Copy)]
pub struct Architecture {
    /// As in `general.architecture`.
    pub name: &'static str,
    pub(super) stacks: Stacks,
    pub(super) wiring: Wiring,
    pub(super) norm: NormKind,
    /// The name of the norm before the FFN.
    pub(super) ffn_norm: &'static str,
    pub(super) positions: Positions,
    /// Token embeddings are multiplied by the square root of the width.
    pub(super) scaled_embedding: bool,
    pub(super) attention_scale: AttentionScale,
    pub(super) query_key_norm: bool,
    pub(super) value_norm: bool,
    pub(super) gated_attention: bool,
    pub(super) windows: Option<Windows>,
    /// Most layers are gated delta-nets.
    pub(super) hybrid: bool,
    pub(super) gate: Gate,
    pub(super) gating: Gating,
    pub(super) routing: Routing,
    /// The default of `final_logit_softcapping`, where the key applies. Zero is no cap.
    pub(super) logit_cap: Option<f32>,
    /// Whether `attention.layer_norm_epsilon` may be missing, which means zero.
    pub(super) optional_epsilon: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stacks {
    Decoder,
    Encoder,
    Both,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wiring {
    /// A norm before each block.
    PreNorm,
    /// A norm before and after each block's body.
    Sandwich,
    /// A norm on the residual after each block.
    PostNorm,
    /// Attention and FFN both read the layer's input.
    Parallel,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Positions {
    Rope(RopePairs),
    /// RoPE on halves, with the pairs shared out among the axes of an image.
    SectionedRope,
    /// A table, in which position 0 has this row.
    Learned(usize),
    /// A learned score per head and bucket of distance.
    Relative,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AttentionScale {
    One,
    HeadSize,
    /// By the head size, but by width per head in the model with this many layers.
    HeadSizeUnlessLayers(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Windows {
    /// One layer in this many sees everything, unless the file has a pattern.
    pub period: usize,
    /// That layer is the first of its period and has no RoPE; otherwise it is the last.
    pub unrotated_first: bool,
    /// Windowed layers share the others' RoPE base and scale; otherwise theirs are 10000 and 1.
    pub shared_rope: bool,
    /// Replaces the file's window size.
    pub size: Option<usize>,
    /// Only windowed layers may look ahead when causality is off.
    pub others_always_causal: bool,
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

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Routing {
    /// Experts replace the dense FFN, and the router reads what they read.
    InPlace,
    /// The router reads the layer's input, and the file says how scores become weights.
    Early,
    /// Experts run beside the dense FFN, each side between norms of its own.
    Beside,
}

const LLAMA: Architecture = Architecture {
    name: "llama",
    stacks: Stacks::Decoder,
    wiring: Wiring::PreNorm,
    norm: NormKind::Rms,
    ffn_norm: "ffn_norm",
    positions: Positions::Rope(RopePairs::Adjacent),
    scaled_embedding: false,
    attention_scale: AttentionScale::HeadSize,
    query_key_norm: false,
    value_norm: false,
    gated_attention: false,
    windows: None,
    hybrid: false,
    gate: Gate::Separate,
    gating: Gating::Plain(Silu),
    routing: Routing::InPlace,
    logit_cap: None,
    optional_epsilon: false,
};
const QWEN2: Architecture = Architecture { name: "qwen2", positions: Positions::Rope(RopePairs::Halves), ..LLAMA };
const QWEN3: Architecture = Architecture { name: "qwen3", query_key_norm: true, ..QWEN2 };
const QWEN35: Architecture = Architecture {
    name: "qwen35",
    ffn_norm: "post_attention_norm",
    positions: Positions::SectionedRope,
    gated_attention: true,
    hybrid: true,
    ..QWEN3
};
const GPT2: Architecture = Architecture {
    name: "gpt2",
    norm: NormKind::Layer,
    positions: Positions::Learned(0),
    gate: Gate::Absent,
    gating: Gating::Plain(Gelu),
    ..LLAMA
};
const GEMMA_WINDOWS: Windows =
    Windows { period: 6, unrotated_first: false, shared_rope: false, size: None, others_always_causal: false };
const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    wiring: Wiring::Sandwich,
    scaled_embedding: true,
    attention_scale: AttentionScale::HeadSizeUnlessLayers(62),
    windows: Some(GEMMA_WINDOWS),
    gating: Gating::Plain(Gelu),
    logit_cap: Some(0.0),
    ..QWEN3
};

/// Every architecture that Hearth runs.
pub const ARCHITECTURES: &[Architecture] = &[
    Architecture { name: "arcee", gate: Gate::Absent, gating: Gating::Plain(ReluSquared), ..LLAMA },
    Architecture { name: "bamboo", gating: Gating::DoubleRelu, ..LLAMA },
    Architecture { name: "bert", stacks: Stacks::Encoder, wiring: Wiring::PostNorm, ..GPT2 },
    Architecture { name: "falcon", wiring: Wiring::Parallel, positions: QWEN2.positions, ..GPT2 },
    GEMMA3,
    Architecture {
        name: "gemma4",
        attention_scale: AttentionScale::One,
        value_norm: true,
        windows: Some(Windows { others_always_causal: true, ..GEMMA_WINDOWS }),
        routing: Routing::Beside,
        logit_cap: Some(30.0),
        ..GEMMA3
    },
    Architecture {
        name: "gpt-oss",
        ffn_norm: "post_attention_norm",
        windows: Some(Windows { period: 2, shared_rope: true, ..GEMMA_WINDOWS }),
        gating: Gating::ClampedSwiglu,
        ..QWEN2
    },
    GPT2,
    LLAMA,
    Architecture { name: "nemotron", positions: QWEN2.positions, gating: Gating::Plain(ReluSquared), ..GPT2 },
    Architecture {
        name: "opt",
        positions: Positions::Learned(2),
        gating: Gating::Plain(Relu),
        optional_epsilon: true,
        ..GPT2
    },
    Architecture { name: "phi3", gate: Gate::Fused, ..QWEN2 },
    QWEN2,
    QWEN3,
    QWEN35,
    Architecture { name: "qwen35moe", ..QWEN35 },
    Architecture { name: "qwen3moe", ..QWEN3 },
    Architecture {
        name: "smallthinker",
        windows: Some(Windows {
            period: 4,
            unrotated_first: true,
            shared_rope: true,
            size: Some(4096),
            ..GEMMA_WINDOWS
        }),
        gating: Gating::Plain(Relu),
        routing: Routing::Early,
        ..QWEN2
    },
    Architecture {
        name: "t5",
        stacks: Stacks::Both,
        positions: Positions::Relative,
        attention_scale: AttentionScale::One,
        gate: Gate::Optional,
        gating: Gating::Plain(Relu),
        ..LLAMA
    },
];

impl Architecture {
    pub fn named(name: &str) -> Result<&'static Self> {
        ARCHITECTURES.iter().find(|arch| arch.name == name).ok_or_else(|| {
            let known: Vec<_> = ARCHITECTURES.iter().map(|arch| arch.name).collect();
            err!("unsupported architecture '{name:.60}'; Hearth runs {}", known.join(", "))
        })
    }
}
