//! A model's keys and tensors, and where each tensor's data comes from. No matrix is computed here.

use super::statistics::fill_normal;
use super::{Arch, Options};
use fastrand::Rng;
use hearth_base::gguf::{Metadata, TensorSpec};
use hearth_base::quant::DType;

/// Columns are shuffled in runs of this many, so that encoded blocks stay whole. The first run is the constant channels.
pub const BLOCK: usize = 32;
/// The rows of OPT's table of positions.
pub const POSITIONS: usize = 2050;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Twin {
    Sparse,
    Dense,
}

/// A base matrix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    Positions,
    Head,
    Attention,
    AttentionOutput,
    Gate,
    Up,
    DownByNeuron,
    Down,
    Fc1,
    Fc2,
}

pub enum Source {
    Vector(Vec<f32>),
    Whole(Role),
    Shuffled {
        role: Role,
        rows: Vec<usize>,
        blocks: Vec<usize>,
        /// For a gate: the expected size of the residual stream, by which the norm has shrunk the constant channels.
        stream_rms: Option<f32>,
    },
}

pub struct Tensor {
    pub spec: TensorSpec,
    pub source: Source,
    pub only: Option<Twin>,
}

pub struct Layout {
    pub tensors: Vec<Tensor>,
    /// For each layer, the base neuron that each of its neurons is.
    pub neurons: Vec<Vec<usize>>,
}

impl Layout {
    pub fn new(options: &Options, vocab_size: usize) -> Self {
        let mut builder = Builder { options, random: Rng::with_seed(options.seed), tensors: Vec::new() };
        builder.ends(vocab_size);
        let layer = |layer| {
            builder.attention(&format!("blk.{layer}"));
            builder.ffn(layer)
        };
        let neurons = (0..options.layers).map(layer).collect();
        Self { tensors: builder.tensors, neurons }
    }
}

struct Builder<'a> {
    options: &'a Options,
    random: Rng,
    tensors: Vec<Tensor>,
}

impl Builder<'_> {
    /// The embedding and the head.
    fn ends(&mut self, vocab_size: usize) {
        let &Options { arch, dtype, embd, .. } = self.options;
        self.add("token_embd.weight", dtype, vec![embd, vocab_size], Source::Whole(Role::Embedding));
        if arch == Arch::Opt {
            self.add("position_embd.weight", dtype, vec![embd, POSITIONS], Source::Whole(Role::Positions));
            // The head is the embedding; a norm weight of either sign keeps it from echoing the input token.
            let unit = (embd as f32).sqrt().recip();
            self.vector("output_norm.weight", embd, 0.0, 2.0 * unit, 0);
            self.vector("output_norm.bias", embd, 0.0, 0.1 * unit, 0);
        } else {
            self.norm("output_norm");
            self.add("output.weight", self.options.head_type(), vec![embd, vocab_size], Source::Whole(Role::Head));
        }
    }

    fn attention(&mut self, prefix: &str) {
        let &Options { arch, embd, single_norm, .. } = self.options;
        let widths = [embd, self.options.kv_width(), self.options.kv_width()];
        let rows = widths.map(|width| self.permutation(embd, 0)[..width].to_vec());
        self.norm(&format!("{prefix}.attn_norm"));
        if arch == Arch::Falcon {
            if !single_norm {
                self.norm(&format!("{prefix}.attn_norm_2"));
            }
            let blocks = self.stream_blocks();
            self.shuffled(&format!("{prefix}.attn_qkv"), Role::Attention, rows.concat(), blocks, None);
        } else {
            self.norm(&format!("{prefix}.ffn_norm"));
            for (name, rows) in ["q", "k", "v"].into_iter().zip(rows) {
                if arch == Arch::Opt {
                    self.vector(&format!("{prefix}.attn_{name}.bias"), rows.len(), 0.0, 0.1, 0);
                }
                let blocks = self.stream_blocks();
                self.shuffled(&format!("{prefix}.attn_{name}"), Role::Attention, rows, blocks, None);
            }
        }
        let (rows, blocks) = (self.permutation(embd, BLOCK), self.stream_blocks());
        self.shuffled(&format!("{prefix}.attn_output"), Role::AttentionOutput, rows, blocks, None);
        if arch == Arch::Opt {
            self.vector(&format!("{prefix}.attn_output.bias"), embd, 0.0, 0.03, BLOCK);
        }
    }

    /// Returns the order of the layer's neurons.
    fn ffn(&mut self, layer: usize) -> Vec<usize> {
        let &Options { arch, embd, ff, rank, .. } = self.options;
        let name = |tensor: &str| format!("blk.{layer}.{tensor}");
        let (neurons, inputs) = (self.permutation(ff, 0), self.stream_blocks());
        let rms = (1.0 + 1.15 * self.options.growth_per_layer() * layer as f32).sqrt();
        let gate = name(if arch.is_gated() { "ffn_gate" } else { "ffn_up" });
        self.shuffled(&gate, Role::Gate, neurons.clone(), inputs.clone(), Some(rms));
        if arch.is_gated() {
            let (rows, blocks) = (self.permutation(ff, 0), self.stream_blocks());
            self.shuffled(&name("ffn_up"), Role::Up, rows, blocks, None);
        }
        // Both sides of `down` move in whole blocks, so that its two layouts stay each other's transpose.
        let (hidden, outputs) = (self.permutation(ff / BLOCK, 0), self.stream_blocks());
        let spread = |blocks: &[usize]| blocks.iter().flat_map(|block| block * BLOCK..(block + 1) * BLOCK).collect();
        self.shuffled(&name("ffn_down_t"), Role::DownByNeuron, spread(&hidden), outputs.clone(), None);
        self.shuffled(&name("ffn_down"), Role::Down, spread(&outputs), hidden, None);
        self.shuffled(&name("fc1"), Role::Fc1, (0..rank).collect(), inputs, None);
        self.shuffled(&name("fc2"), Role::Fc2, neurons.clone(), (0..rank / BLOCK).collect(), None);
        if arch == Arch::Opt {
            self.vector(&name("ffn_up.bias"), ff, 0.0, 0.1, 0);
            self.vector(&name("ffn_down_t.bias"), embd, 0.0, 0.03, BLOCK);
        }
        neurons
    }

    /// Leaves the first `fixed` in place.
    fn permutation(&mut self, len: usize, fixed: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..len).collect();
        self.random.shuffle(&mut order[fixed..]);
        order
    }

    /// An order for the residual stream's blocks that keeps the constant channels first.
    fn stream_blocks(&mut self) -> Vec<usize> {
        self.permutation(self.options.embd / BLOCK, 1)
    }

    fn norm(&mut self, name: &str) {
        self.vector(&format!("{name}.weight"), self.options.embd, 1.0, 0.1, BLOCK);
        if !self.options.arch.is_gated() {
            self.vector(&format!("{name}.bias"), self.options.embd, 0.0, 0.05, BLOCK);
        }
    }

    /// The first `constant` values are exactly `mean`.
    fn vector(&mut self, name: &str, len: usize, mean: f32, deviation: f32, constant: usize) {
        let mut values = vec![0.0; len];
        fill_normal(&mut self.random, deviation, &mut values[constant..]);
        values.iter_mut().for_each(|value| *value += mean);
        self.add(name, DType::F32, vec![len], Source::Vector(values));
    }

    fn shuffled(&mut self, name: &str, role: Role, rows: Vec<usize>, blocks: Vec<usize>, stream_rms: Option<f32>) {
        let shape = vec![blocks.len() * BLOCK, rows.len()];
        let source = Source::Shuffled { role, rows, blocks, stream_rms };
        self.add(&format!("{name}.weight"), self.options.dtype, shape, source);
    }

    fn add(&mut self, name: &str, dtype: DType, shape: Vec<usize>, source: Source) {
        let only = match source {
            Source::Shuffled { role: Role::Down, .. } => Some(Twin::Dense),
            Source::Shuffled { role: Role::DownByNeuron | Role::Fc1 | Role::Fc2, .. } => Some(Twin::Sparse),
            _ => None,
        };
        self.tensors.push(Tensor { spec: TensorSpec { name: name.to_owned(), dtype, shape }, source, only });
    }
}

pub fn metadata(options: &Options, twin: Twin, tokenizer: &Metadata) -> Metadata {
    let arch = options.arch;
    // llama.cpp knows Bamboo's shapes only as llama.
    let prefix = if twin == Twin::Dense && arch.is_gated() { "llama" } else { arch.name() };
    let file_type = if options.dtype == DType::Q8_0 { 7 } else { options.dtype.id() };
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", prefix);
    metadata.set("general.name", format!("synthetic {}", arch.name()).as_str());
    metadata.set("general.file_type", file_type);
    metadata.set("general.quantization_version", 2u32);
    for (key, size, present) in [
        ("context_length", if arch == Arch::Opt { POSITIONS } else { 2048 }, true),
        ("embedding_length", options.embd, true),
        ("block_count", options.layers, true),
        ("feed_forward_length", options.ff, true),
        ("attention.head_count", options.heads, true),
        ("attention.head_count_kv", options.kv_heads(), arch != Arch::Opt),
        ("rope.dimension_count", options.embd / options.heads, arch.is_gated()),
    ] {
        if present {
            metadata.set(&format!("{prefix}.{key}"), size as u32);
        }
    }
    if arch != Arch::Opt {
        let kind = if arch.is_gated() { "_rms" } else { "" };
        metadata.set(&format!("{prefix}.attention.layer_norm{kind}_epsilon"), 1e-5f32);
    }
    if let (Twin::Sparse, Some(threshold)) = (twin, options.threshold) {
        metadata.set("powerinfer.sparse_threshold", threshold);
    }
    for (key, value) in tokenizer.iter() {
        metadata.set(key, value.clone());
    }
    metadata
}
