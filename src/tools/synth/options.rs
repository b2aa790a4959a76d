//! What to generate.

use hearth_base::quant::DType;
use hearth_base::{Error, Result, ensure, err};
use std::path::PathBuf;
use std::str::FromStr;

/// The variance that all FFNs together add to the residual stream.
const GROWTH: f32 = 0.6;

/// The architectures that PowerInfer files have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    Llama,
    Bamboo,
    Falcon,
    Opt,
}

impl Arch {
    pub const ALL: [Self; 4] = [Self::Llama, Self::Bamboo, Self::Falcon, Self::Opt];

    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Bamboo => "bamboo",
            Self::Falcon => "falcon",
            Self::Opt => "opt",
        }
    }

    /// These also use RMS norms, where the others use layer norms.
    pub(super) fn is_gated(self) -> bool {
        matches!(self, Self::Llama | Self::Bamboo)
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|arch| arch.name() == text)
            .ok_or_else(|| err!("expected llama, bamboo, falcon or opt"))
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub arch: Arch,
    /// F16, Q8_0 or Q4_0.
    pub dtype: DType,
    pub embd: usize,
    pub ff: usize,
    pub layers: usize,
    pub heads: usize,
    /// `None` means as many as `heads`, which OPT always has.
    pub kv_heads: Option<usize>,
    /// The predictor's width.
    pub rank: usize,
    /// A GGUF file to take the tokenizer from, in place of the built-in one.
    pub vocab_file: Option<PathBuf>,
    /// The size of the built-in vocabulary.
    pub vocab_size: usize,
    pub seed: u64,
    /// The mean share of neurons that the predictor selects at a threshold of 0.
    pub density: f32,
    /// The share of selections that fall in the hottest fifth of the neurons.
    pub hot_share: f32,
    /// The true firing rate relative to the predicted one.
    pub precision: f32,
    /// The part of the gate that the predictor cannot see.
    pub noise: f32,
    /// Stored as `powerinfer.sparse_threshold`.
    pub threshold: Option<f32>,
    /// Falcon without `attn_norm_2`.
    pub single_norm: bool,
    pub dense_twin: bool,
    /// Whether to write `activation/`.
    pub profile: bool,
    /// Leaves the weights out, which is enough for planning.
    pub header_only: bool,
}

impl Default for Options {
    /// A model of a few megabytes.
    fn default() -> Self {
        Self {
            arch: Arch::Llama,
            dtype: DType::F16,
            embd: 256,
            ff: 1024,
            layers: 4,
            heads: 4,
            kv_heads: None,
            rank: 256,
            vocab_file: None,
            vocab_size: 384,
            seed: 0,
            density: 0.11,
            hot_share: 0.8,
            precision: 0.8,
            noise: 0.15,
            threshold: None,
            single_norm: false,
            dense_twin: true,
            profile: true,
            header_only: false,
        }
    }
}

impl Options {
    /// `tiny` is the default. `small`, `7b` and `falcon-40b` have ProSparse-7B's published rates; the last two have
    /// the shapes of LLaMA-2-7B and Falcon-40B.
    pub fn preset(name: &str) -> Result<Self> {
        let rates = Self { dtype: DType::Q4_0, density: 0.25, hot_share: 0.55, precision: 0.45, ..Self::default() };
        let seven =
            Self { embd: 4096, ff: 11008, layers: 32, heads: 32, rank: 1536, vocab_size: 32000, ..rates.clone() };
        match name {
            "tiny" => Ok(Self::default()),
            "small" => Ok(Self { layers: 12, rank: 64, ..rates }),
            "7b" => Ok(seven),
            "falcon-40b" => Ok(Self {
                arch: Arch::Falcon,
                embd: 8192,
                ff: 32768,
                layers: 60,
                heads: 128,
                kv_heads: Some(8),
                vocab_size: 65024,
                ..seven
            }),
            _ => Err(err!("expected tiny, small, 7b or falcon-40b")),
        }
    }

    pub(super) fn kv_heads(&self) -> usize {
        self.kv_heads.filter(|_| self.arch != Arch::Opt).unwrap_or(self.heads)
    }

    pub(super) fn kv_width(&self) -> usize {
        self.embd / self.heads * self.kv_heads()
    }

    /// The variance that one FFN adds to the residual stream. Attention adds less.
    pub(super) fn growth_per_layer(&self) -> f32 {
        GROWTH / self.layers as f32
    }

    /// A Q4_0 model's head is Q6_K where its rows allow, as the Q4_0 recipe makes it.
    pub(super) fn head_type(&self) -> DType {
        let promoted = self.dtype == DType::Q4_0 && self.embd.is_multiple_of(256) && self.arch != Arch::Falcon;
        if promoted { DType::Q6_K } else { self.dtype }
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(matches!(self.dtype, DType::F16 | DType::Q8_0 | DType::Q4_0), "the type must be F16, Q8_0 or Q4_0");
        for (name, size, step, limit) in [
            ("embd", self.embd, 64, 1 << 15),
            ("ff", self.ff, 32, 1 << 17),
            ("rank", self.rank, 64, 1 << 15),
            ("layers", self.layers, 1, 256),
            ("heads", self.heads, 1, self.embd / 2),
            ("kv-heads", self.kv_heads(), 1, self.heads),
        ] {
            ensure!((step..=limit).contains(&size), "{name} must be from {step} to {limit}, not {size}");
            ensure!(size % step == 0, "{name} must be a multiple of {step}, not {size}");
        }
        ensure!(self.embd.is_multiple_of(2 * self.heads), "embd must divide into heads of an even size");
        ensure!(self.heads.is_multiple_of(self.kv_heads()), "heads must be a multiple of kv-heads");
        for (name, value, range) in [
            ("density", self.density, 0.001..=0.95),
            ("hot-share", self.hot_share, 0.2..=1.0),
            ("precision", self.precision, 0.01..=1.0),
            ("noise", self.noise, 0.0..=100.0),
        ] {
            ensure!(range.contains(&value), "{name} must be from {} to {}, not {value}", range.start(), range.end());
        }
        Ok(())
    }
}
