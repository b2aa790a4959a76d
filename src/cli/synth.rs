//! `hearth synth`.

use std::path::PathBuf;

use hearth_base::quant::DType;
use hearth_base::{Result, err};
use hearth_tools::synth::{Arch, Options, generate};

use crate::terminal;

/// Write a sparse model with random weights, its dense twin and its profile, for tests and benchmarks
#[derive(clap::Args)]
pub struct Args {
    /// The folder to write into
    folder: PathBuf,
    /// tiny, small, 7b or falcon-40b; the other options change single values of it
    #[arg(long, value_name = "NAME", default_value = "tiny", value_parser = Options::preset)]
    preset: Options,
    /// llama, bamboo, falcon or opt
    #[arg(long)]
    arch: Option<Arch>,
    /// f16, q8_0 or q4_0
    #[arg(long = "type", value_name = "TYPE", value_parser = tensor_type)]
    dtype: Option<DType>,
    /// The width of the residual stream
    #[arg(long, value_name = "N")]
    embd: Option<usize>,
    /// Neurons in each FFN
    #[arg(long, value_name = "N")]
    ff: Option<usize>,
    /// Layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Attention heads
    #[arg(long, value_name = "N")]
    heads: Option<usize>,
    /// Key and value heads
    #[arg(long, value_name = "N")]
    kv_heads: Option<usize>,
    /// The predictor's width
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// A GGUF file to take the tokenizer from
    #[arg(long, value_name = "FILE")]
    vocab: Option<PathBuf>,
    /// The size of the built-in vocabulary
    #[arg(long, value_name = "N", conflicts_with = "vocab")]
    vocab_size: Option<usize>,
    /// The mean share of neurons that the predictor selects
    #[arg(long, value_name = "SHARE")]
    density: Option<f32>,
    /// The share of selections in the hottest fifth of the neurons
    #[arg(long, value_name = "SHARE")]
    hot_share: Option<f32>,
    /// The true firing rate relative to the predicted one
    #[arg(long, value_name = "SHARE")]
    precision: Option<f32>,
    /// A predictor threshold to store in the file
    #[arg(long, value_name = "SCORE", allow_negative_numbers = true)]
    threshold: Option<f32>,
    /// The same seed gives the same files
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Give Falcon one norm in each layer
    #[arg(long)]
    single_norm: bool,
    /// Write no dense twin
    #[arg(long)]
    no_dense: bool,
    /// Write no activation profile
    #[arg(long)]
    no_profile: bool,
    /// Leave the weights out, which is enough for `hearth plan`
    #[arg(long)]
    header_only: bool,
}

fn tensor_type(name: &str) -> Result<DType> {
    DType::from_name(name).ok_or_else(|| err!("expected f16, q8_0 or q4_0"))
}

pub fn run(args: Args) -> Result<()> {
    let preset = args.preset;
    let options = Options {
        arch: args.arch.unwrap_or(preset.arch),
        dtype: args.dtype.unwrap_or(preset.dtype),
        embd: args.embd.unwrap_or(preset.embd),
        ff: args.ff.unwrap_or(preset.ff),
        layers: args.layers.unwrap_or(preset.layers),
        heads: args.heads.unwrap_or(preset.heads),
        kv_heads: args.kv_heads.or(preset.kv_heads),
        rank: args.rank.unwrap_or(preset.rank),
        vocab_file: args.vocab,
        vocab_size: args.vocab_size.unwrap_or(preset.vocab_size),
        seed: args.seed,
        density: args.density.unwrap_or(preset.density),
        hot_share: args.hot_share.unwrap_or(preset.hot_share),
        precision: args.precision.unwrap_or(preset.precision),
        threshold: args.threshold,
        single_norm: args.single_norm,
        dense_twin: !args.no_dense,
        profile: !args.no_profile,
        header_only: args.header_only,
        ..preset
    };
    let written = generate(&args.folder, &options, &terminal::progress)?;
    for path in [written.sparse].into_iter().chain(written.dense) {
        terminal::note(format_args!("wrote {}", path.display()));
    }
    Ok(())
}
