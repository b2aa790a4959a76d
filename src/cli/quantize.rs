//! `hearth quantize`.

use std::path::PathBuf;

use hearth::quantize::{Options, Recipe, quantize};
use hearth_base::quant::DType;
use hearth_base::{Result, err};
use hearth_tools::resolve::model_file;

use crate::terminal;

/// Write a model's weights in a smaller type
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF or PowerInfer file, or a hub name
    model: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// q8_0, q6_k, q5_k_m, q5_k_s, q5_1, q5_0, q4_k_m, q4_k_s, q4_1, q4_0, f16, bf16 or f32
    #[arg(long = "type", value_name = "TYPE")]
    recipe: Recipe,
    /// The output head's tensor type
    #[arg(long, value_name = "TYPE", value_parser = tensor_type)]
    output_type: Option<DType>,
    /// The embedding table's tensor type
    #[arg(long, value_name = "TYPE", value_parser = tensor_type)]
    embedding_type: Option<DType>,
    /// Give the sensitive matrices no extra bits
    #[arg(long)]
    pure: bool,
    /// Accept input that is already quantized, at a cost in quality
    #[arg(long)]
    allow_requantize: bool,
    /// Print the size and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Threads to use [default: every CPU]
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,
}

fn tensor_type(name: &str) -> Result<DType> {
    DType::from_name(name).ok_or_else(|| err!("not a tensor type such as f16, q8_0 or q6_k"))
}

pub fn run(args: Args) -> Result<()> {
    let Args { model, output, recipe, output_type, embedding_type, pure, allow_requantize, dry_run, threads } = args;
    let (recipe, threads, output) = (Some(recipe), threads.unwrap_or(0), output.unwrap_or_default());
    let options =
        Options { recipe, threads, output_type, embedding_type, pure, allow_requantize, dry_run, ..Options::default() };
    let summary = quantize(&model_file(&model, &terminal::progress)?, &output, &options, &terminal::progress)?;
    if dry_run {
        return terminal::print(format_args!("{summary}\n"));
    }
    terminal::note(format_args!("wrote {}: {summary}", output.display()));
    Ok(())
}
