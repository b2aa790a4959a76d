//! Quantizing whole files. tests/conformance/test_quantize.py compares types and quality with upstream's.

use std::fs;
use std::path::{Path, PathBuf};

use hearth::quantize::{self, Data, Options, Source, Summary};
use hearth_base::Result;
use hearth_base::gguf::{Gguf, Magic, Metadata, TensorSpec, Value};
use hearth_base::quant::{DType, dequantize_row};
use tempfile::TempDir;

fn fixture() -> PathBuf {
    crate::harness::fixture("llama.powerinfer.gguf")
}

fn options(recipe: &str) -> Options<'static> {
    Options { recipe: Some(recipe.parse().unwrap()), ..Options::default() }
}

fn run(input: &Path, output: &Path, options: &Options) -> Result<Summary> {
    quantize::quantize(input, output, options, &|_, _, _| {})
}

fn open(path: &Path) -> (Vec<u8>, Gguf) {
    let bytes = fs::read(path).unwrap();
    let gguf = Gguf::parse(&bytes).unwrap();
    (bytes, gguf)
}

fn weights((bytes, gguf): &(Vec<u8>, Gguf), name: &str) -> Vec<f32> {
    let tensor = gguf.tensor(name).unwrap();
    let mut values = vec![0.0; tensor.spec.elements()];
    dequantize_row(tensor.spec.dtype, &bytes[tensor.data.clone()], &mut values);
    values
}

/// Writes a model of 16 layers whose every weight is `value`.
fn write_model(path: &Path, value: f32, options: &Options) -> Result<Summary> {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("llama.block_count", 16u32);
    let mut shapes = vec![("token_embd.weight".to_owned(), vec![256, 2])];
    for layer in (0..16).rev() {
        let tensors = [
            ("attn_v", vec![256, 2]),
            ("attn_q", vec![96, 2]),
            ("attn_k", vec![40, 2]),
            ("ffn_down", vec![256, 2]),
            ("ffn_norm", vec![256]),
        ];
        shapes.extend(tensors.map(|(name, shape)| (format!("blk.{layer}.{name}.weight"), shape)));
    }
    let sources = shapes.into_iter().map(|(name, shape)| Source {
        spec: TensorSpec { name, dtype: DType::F32, shape },
        data: Data::Computed(Box::new(move |_, out| out.fill(value))),
    });
    quantize::write(path, Magic::Gguf, metadata, sources.collect(), options, &|_, _, _| {})
}

#[test]
fn a_powerinfer_file_keeps_its_magic_its_keys_and_its_weights() {
    let folder = TempDir::new().unwrap();
    let (output, before) = (folder.path().join("out.gguf"), open(&fixture()));
    for (recipe, file_type, bound) in [("f32", 0, 0.0), ("q8_0", 7, 0.01), ("q4_k_m", 15, 0.08), ("q4_0", 2, 0.15)] {
        let summary = run(&fixture(), &output, &options(recipe)).unwrap();
        let after = open(&output);
        assert_eq!(after.1.magic, Magic::PowerInfer);
        assert_eq!(summary.bytes_out, after.1.tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>());
        let mut metadata = before.1.metadata.clone();
        metadata.set("general.file_type", Value::U32(file_type));
        assert!(after.1.metadata == metadata);
        for name in before.1.tensors.iter().map(|tensor| &tensor.spec.name) {
            let (exact, rounded) = (weights(&before, name), weights(&after, name));
            let miss: f32 = exact.iter().zip(&rounded).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (miss / exact.iter().map(|a| a * a).sum::<f32>()).sqrt();
            assert!(error <= bound, "{recipe} {name}: {error}");
        }
    }
}

#[test]
fn the_bytes_do_not_depend_on_the_threads() {
    let folder = TempDir::new().unwrap();
    let [one, many] = [1, 4].map(|threads| {
        let output = folder.path().join(format!("{threads}.gguf"));
        run(&fixture(), &output, &Options { threads, ..options("q5_k_m") }).unwrap();
        fs::read(output).unwrap()
    });
    assert!(one == many);
}

#[test]
fn a_recipe_favours_some_layers_and_falls_back_on_narrow_rows() {
    let folder = TempDir::new().unwrap();
    let output = folder.path().join("out.gguf");
    let types = |options: &Options| {
        write_model(&output, 1.0, options).unwrap();
        let (_, gguf) = open(&output);
        move |name: &str| gguf.tensor(&format!("{name}.weight")).unwrap().spec.dtype
    };
    let dtype = types(&options("q4_k_m"));
    for layer in 0..16 {
        let expected = if [0, 1, 4, 7, 10, 13, 14, 15].contains(&layer) { DType::Q6_K } else { DType::Q4_K };
        assert_eq!(["attn_v", "ffn_down"].map(|name| dtype(&format!("blk.{layer}.{name}"))), [expected; 2], "{layer}");
    }
    let names = ["token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.ffn_norm"];
    assert_eq!(names.map(dtype), [DType::Q6_K, DType::Q5_0, DType::F16, DType::F32]);

    let by_name = |name: &str| name.contains("attn_q").then_some(DType::Q8_0);
    let dtype = types(&Options {
        pure: true,
        embedding_type: Some(DType::BF16),
        type_by_name: Some(&by_name),
        ..options("q4_k_m")
    });
    assert_eq!(["token_embd", "blk.0.attn_q", "blk.0.attn_v"].map(dtype), [DType::BF16, DType::Q8_0, DType::Q4_K]);
}

#[test]
fn a_failure_names_its_cause_and_leaves_the_old_output_alone() {
    let folder = TempDir::new().unwrap();
    let (quantized, output) = (folder.path().join("q8.gguf"), folder.path().join("out.gguf"));
    run(&fixture(), &quantized, &options("q8_0")).unwrap();
    fs::write(&output, "old").unwrap();
    let importance = [("blk.0.attn_q.weight", &[1.0; 3][..])].into();
    let failures = [
        (run(&quantized, &output, &options("q4_0")), "--allow-requantize"),
        (run(&quantized, &quantized, &options("q8_0")), "is an input"),
        (run(&output, &quantized, &options("q8_0")), "out.gguf"),
        (run(&fixture(), folder.path(), &options("q8_0")), "not a regular file"),
        (run(&fixture(), &output, &Options { output_type: Some(DType::I8), ..options("q8_0") }), "I8"),
        (run(&fixture(), &output, &Options { importance, ..options("q4_0") }), "importance"),
        (write_model(&output, f32::NAN, &options("q4_0")), "NaN"),
        (write_model(&output, 1e5, &options("f16")), "does not fit F16"),
    ];
    for (outcome, cause) in failures {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    run(&quantized, &output, &Options { allow_requantize: true, dry_run: true, ..options("q4_0") }).unwrap();
    assert_eq!(fs::read(&output).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}
