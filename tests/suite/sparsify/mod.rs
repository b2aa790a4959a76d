//! `hearth sparsify` and `hearth profile`, and the engine on what they write.

mod files;
mod predictors;
mod profile;
mod thresholds;

use crate::harness::*;
use hearth::{ContextOptions, DType, Model};
use hearth_base::Result;
use hearth_tools::sparsify::{Options, Report, sparsify};
use hearth_tools::synth::{self, Arch};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::TempDir;

/// A small synthetic model, whose gates mostly follow a few directions.
pub fn shape(arch: Arch, dtype: DType) -> synth::Options {
    let (embd, ff, rank, vocab_size) = (128, 512, 64, 1000);
    synth::Options {
        arch,
        dtype,
        embd,
        ff,
        layers: 2,
        heads: 2,
        rank,
        vocab_size,
        profile: false,
        ..Default::default()
    }
}

pub fn dense_twin(shape: &synth::Options) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = synth::generate(folder.path(), shape, &|_, _, _| {}).unwrap().dense.unwrap();
    (folder, path)
}

pub fn quick(activation: &str, max_kl: f64) -> Options {
    Options { max_kl, tokens: Some(320), activation: Some(activation.into()), threads: 1, ..Options::default() }
}

/// Writes beside the input.
pub fn run(input: &Path, options: &Options) -> Result<(PathBuf, Report)> {
    quiet_log();
    let output = input.with_file_name("sparse.gguf");
    sparsify(input, &output, options, &|_, done, total| assert!(done <= total)).map(|report| (output, report))
}

fn with_activation(path: &Path, activation: &str) -> Arc<Model> {
    let overrides = vec![("hearth.ffn_activation".into(), activation.into())];
    hearth_tools::calibration::load(hearth::Source::Path(path), overrides).unwrap()
}

/// The logits of 24 tokens, `chunk` to a decode.
fn logits(model: &Arc<Model>, chunk: usize) -> Logits {
    feed(&mut crate::tiny::ready(model, ContextOptions::default()), 0, &crate::tiny::tokens(5, 24), chunk)
}
