//! The generator's models have the sparsity that was asked for, and profiles that describe it.

use hearth_base::gguf::{Gguf, Magic};
use hearth_base::quant::{DType, dequantize_row};
use hearth_tools::synth::{Arch, Options, generate};
use std::path::Path;

const EMBD: usize = 256;
const FF: usize = 320;

struct File {
    gguf: Gguf,
    bytes: Vec<u8>,
}

impl File {
    fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        Self { gguf: Gguf::parse(&bytes).unwrap(), bytes }
    }

    fn values(&self, name: &str) -> Vec<f32> {
        let tensor = self.gguf.tensor(&format!("{name}.weight")).unwrap();
        let mut values = vec![0.0; tensor.spec.elements()];
        dequantize_row(tensor.spec.dtype, &self.bytes[tensor.data.clone()], &mut values);
        values
    }

    /// For each token's embedding, which of a layer's neurons the predictor selects and which the gate opens.
    fn activity(&self, layer: usize, gate: &str) -> Vec<(bool, bool)> {
        let [fc1, fc2, gate] = ["fc1", "fc2", gate].map(|name| self.values(&format!("blk.{layer}.{name}")));
        let product = |matrix: &[f32], x: &[f32]| -> Vec<f32> {
            matrix.chunks(x.len()).map(|row| row.iter().zip(x).map(|(weight, x)| weight * x).sum()).collect()
        };
        let token = |x: &[f32]| {
            let hidden: Vec<_> = product(&fc1, x).iter().map(|value| value.max(0.0)).collect();
            product(&fc2, &hidden).into_iter().zip(product(&gate, x)).map(|(score, gate)| (score >= 0.0, gate > 0.0))
        };
        self.values("token_embd").chunks(EMBD).flat_map(token).collect()
    }
}

fn small() -> Options {
    Options { embd: EMBD, ff: FF, layers: 1, rank: 128, density: 0.25, hot_share: 0.55, ..Options::default() }
}

#[test]
fn the_predictor_selects_the_density_asked_for_and_predicts_the_gate() {
    for (arch, dtype) in Arch::ALL.into_iter().zip([DType::Q4_0, DType::Q8_0, DType::F16, DType::F16]) {
        let folder = tempfile::tempdir().unwrap();
        let written = generate(folder.path(), &Options { arch, dtype, precision: 0.5, ..small() }, &|_, _, _| {});
        let gate = if matches!(arch, Arch::Llama | Arch::Bamboo) { "ffn_gate" } else { "ffn_up" };
        let activity = File::read(&written.unwrap().sparse).activity(0, gate);
        let share =
            |test: fn(&&(bool, bool)) -> bool| activity.iter().filter(test).count() as f32 / activity.len() as f32;
        let (selected, open, both) = (share(|n| n.0), share(|n| n.1), share(|n| n.0 && n.1));
        assert!((selected - 0.25).abs() < 0.02 && (open - 0.125).abs() < 0.02, "{arch:?}: {selected}, {open}");
        assert!(both / open > 0.97, "{arch:?}: recall {}", both / open);
    }
}

#[test]
fn each_of_twelve_layers_gets_its_own_profile() {
    let folder = tempfile::tempdir().unwrap();
    let path = generate(folder.path(), &Options { layers: 12, ..small() }, &|_, _, _| {}).unwrap().sparse;
    let model = File::read(&path);
    let heat = hearth::profile::load(hearth::Model::open(&path).unwrap().files(), &[FF; 12]).unwrap();
    for layer in [1, 2, 10, 11] {
        let activity = model.activity(layer, "ffn_gate");
        let selections = |neuron: usize| activity.chunks(FF).filter(|token| token[neuron].0).count();
        let error =
            |neuron: usize| (selections(neuron) as f32 / (activity.len() / FF) as f32 - heat[layer][neuron]).abs();
        let mean_error = (0..FF).map(error).sum::<f32>() / FF as f32;
        assert!(mean_error < 0.04, "layer {layer}: {mean_error}");
    }
}

#[test]
fn the_dense_twin_has_the_same_weights() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { threshold: Some(-0.5), ..small() };
    let written = generate(folder.path(), &options, &|_, _, _| {}).unwrap();
    let (sparse, dense) = (File::read(&written.sparse), File::read(&written.dense.unwrap()));
    assert_eq!((sparse.gguf.magic, dense.gguf.magic), (Magic::PowerInfer, Magic::Gguf));
    assert_eq!(sparse.gguf.metadata.float("powerinfer.sparse_threshold"), Ok(Some(-0.5)));
    assert!(dense.gguf.tensor("blk.0.fc1.weight").is_none());
    for name in ["token_embd", "output", "blk.0.attn_q", "blk.0.ffn_gate", "blk.0.ffn_up"] {
        assert!(sparse.values(name) == dense.values(name), "{name}");
    }
    let (by_neuron, down) = (sparse.values("blk.0.ffn_down_t"), dense.values("blk.0.ffn_down"));
    assert!((0..FF * EMBD).all(|index| by_neuron[index] == down[index % EMBD * FF + index / EMBD]));
}

#[test]
fn a_seed_fixes_the_file_and_a_header_is_its_start() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = |options| std::fs::read(generate(folder.path(), &options, &|_, _, _| {}).unwrap().sparse).unwrap();
    let (whole, header) = (bytes(small()), bytes(Options { header_only: true, ..small() }));
    assert!(whole == bytes(small()) && whole != bytes(Options { seed: 1, ..small() }));
    assert!(whole.starts_with(&header));
    assert_eq!(Gguf::parse_header(&header).unwrap().tensors[0].data.start, header.len());
}

#[test]
fn bad_options_and_another_model_s_folder_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let failure = |options| generate(folder.path(), &options, &|_, _, _| {}).unwrap_err().to_string();
    assert!(failure(Options { embd: 100, ..small() }).contains("embd"));
    assert!(failure(Options { heads: 0, ..small() }).contains("heads"));
    assert!(failure(Options { density: f32::NAN, ..small() }).contains("density"));
    assert!(failure(Options { vocab_size: 10, ..small() }).contains("vocab-size"));
    std::fs::create_dir(folder.path().join("activation")).unwrap();
    assert!(failure(small()).contains("another model"));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}
