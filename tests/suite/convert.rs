//! Converting checkpoints. tests/tools/checkpoints.py had Transformers write them, with its own ids and logits.

use std::fs;
use std::path::{Path, PathBuf};

use hearth::{Batch, ContextOptions, Token};
use hearth_base::Result;
use hearth_base::gguf::{Gguf, Magic, Metadata};
use hearth_tools::convert::{Options, convert};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::harness::{context, feed, fixture, load, relative_error};

/// A copy of a checkpoint, which a test may alter.
struct Checkpoint {
    folder: TempDir,
    options: Options,
}

impl Checkpoint {
    fn copy(name: &str) -> Self {
        let (original, folder) = (fixture("checkpoints").join(name), TempDir::new().unwrap());
        for file in fs::read_dir(&original).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
            fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        let predictors = Some(original.join("predictors")).filter(|folder| folder.exists());
        Self { folder, options: Options { predictors, recipe: "f32".parse().unwrap(), ..Options::default() } }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    fn json(&self, file: &str) -> Json {
        serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap()
    }

    fn with(self, file: &str, key: &str, value: Json) -> Self {
        let mut json = self.json(file);
        json[key] = value;
        fs::write(self.path(file), json.to_string()).unwrap();
        self
    }

    fn convert(&self) -> Result<PathBuf> {
        convert(self.folder.path(), &self.path("out.gguf"), &self.options, &|_, _, _| {})?;
        Ok(self.path("out.gguf"))
    }

    fn metadata(&self) -> Metadata {
        header(&self.convert().unwrap()).metadata
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        let message = self.convert().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        assert!(!self.path("out.gguf").exists());
    }

    fn tokenize(&self, text: &str) -> Vec<Token> {
        load(&self.convert().unwrap()).vocab().tokenize(text.as_bytes(), true, true).unwrap()
    }
}

fn header(path: &Path) -> Gguf {
    Gguf::parse(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn every_family_gives_the_ids_and_logits_of_transformers() {
    for name in ["llama", "mistral", "qwen2", "qwen3", "falcon", "relu-llama", "relu-falcon", "relu-opt"] {
        let checkpoint = Checkpoint::copy(name);
        let (path, expected) = (checkpoint.convert().unwrap(), checkpoint.json("expected.json"));
        assert_eq!(header(&path).magic == Magic::PowerInfer, name.starts_with("relu"));
        let ids = checkpoint.tokenize(expected["text"].as_str().unwrap());
        assert_eq!(json!(ids), expected["ids"], "{name}");
        let logits = feed(&mut context(&load(&path), ContextOptions::default()), 0, &ids, ids.len());
        let expected: Vec<f32> = serde_json::from_value(expected["logits"].clone()).unwrap();
        let error = relative_error(logits.last().unwrap(), &expected);
        assert!(error < 3e-3, "{name}: {error}");
    }
}

#[test]
fn t5_gives_the_logits_of_transformers_with_its_head_tied_or_not() {
    for name in ["t5", "t5-gated"] {
        let checkpoint = Checkpoint::copy(name);
        let (model, expected) = (load(&checkpoint.convert().unwrap()), checkpoint.json("expected.json"));
        let ids: Vec<Token> = serde_json::from_value(expected["ids"].clone()).unwrap();
        let (mut context, mut source) = (context(&model, ContextOptions::default()), Batch::default());
        source.push_run(&ids, 0, 0);
        context.encode(&source).unwrap();
        let expected: Vec<f32> = serde_json::from_value(expected["logits"].clone()).unwrap();
        let error = relative_error(feed(&mut context, 0, &ids, ids.len()).last().unwrap(), &expected);
        assert!(error < 3e-3, "{name}: {error}");
    }
}

#[test]
fn a_head_of_its_own_is_kept_whatever_the_configuration_says() {
    let checkpoint = Checkpoint::copy("mistral").with("config.json", "tie_word_embeddings", json!(true));
    assert!(header(&checkpoint.convert().unwrap()).tensor("output.weight").is_some());
}

#[test]
fn a_stated_yarn_factor_replaces_the_usual_one() {
    let checkpoint = Checkpoint::copy("qwen2");
    let logits = |checkpoint: &Checkpoint| {
        feed(&mut context(&load(&checkpoint.convert().unwrap()), ContextOptions::default()), 0, &[5, 6, 7], 3).remove(2)
    };
    let (usual, mut rope) = (logits(&checkpoint), checkpoint.json("config.json")["rope_parameters"].clone());
    let [same, other] = [1.0 + 0.1 * 4f64.ln(), 1.0].map(|factor| {
        rope["attention_factor"] = json!(factor);
        logits(&Checkpoint::copy("qwen2").with("config.json", "rope_parameters", rope.clone()))
    });
    assert!(relative_error(&same, &usual) < 1e-3 && relative_error(&other, &usual) > 1e-2);
}

#[test]
fn the_output_never_replaces_the_weights() {
    let checkpoint = Checkpoint::copy("qwen2");
    let weights = checkpoint.path("model.safetensors");
    let error = convert(checkpoint.folder.path(), &weights, &checkpoint.options, &|_, _, _| {}).unwrap_err();
    assert!(error.to_string().contains("is an input") && checkpoint.convert().is_ok(), "{error}");
}

#[test]
fn the_activation_is_recorded() {
    let activation =
        |checkpoint: &Checkpoint| checkpoint.metadata().text("hearth.ffn_activation").unwrap().unwrap().to_owned();
    assert_eq!(activation(&Checkpoint::copy("llama")), "silu");
    assert_eq!(activation(&Checkpoint::copy("falcon")), "gelu");
    assert_eq!(activation(&Checkpoint::copy("relu-llama")), "relu");
    assert_eq!(activation(&Checkpoint::copy("relu-llama").with("config.json", "model_type", json!("bamboo"))), "drelu");

    let prosparse = Checkpoint::copy("llama").with("config.json", "hidden_act", json!("fatrelu"));
    let mut prosparse = prosparse.with("config.json", "hidden_act_param", json!(0.03));
    assert_eq!(prosparse.metadata().float("hearth.ffn_activation_threshold").unwrap(), Some(0.03));
    prosparse.options.activation = Some("relu2".into());
    assert_eq!(activation(&prosparse), "relu2");
}

#[test]
fn word_piece_and_unigram_tokenizers_convert() {
    let checkpoint = Checkpoint::copy("qwen2");
    fs::remove_file(checkpoint.path("tokenizer.json")).unwrap();
    fs::write(checkpoint.path("vocab.txt"), "[PAD]\r\n[CLS]\r\n[SEP]\r\n[UNK]\r\nfire\r\n##place\r\n!\r\n").unwrap();
    assert_eq!(checkpoint.tokenize("Fíreplace! ash"), [1, 4, 5, 6, 3, 2]);

    let pieces =
        json!([["<unk>", 0], ["<s>", 0], ["</s>", 0], ["▁", -3], ["▁a", -2], ["ab", -1], ["b", -4], ["a", -4]]);
    let tokenizer = json!({"model": {"unk_id": 0, "vocab": pieces}, "pre_tokenizer": {"type": "Metaspace"}});
    fs::write(checkpoint.path("tokenizer.json"), tokenizer.to_string()).unwrap();
    assert_eq!(checkpoint.tokenize("ab a?"), [3, 5, 4, 0, 2]);
}

#[test]
fn files_saved_by_other_tools_convert_the_same() {
    let checkpoint = Checkpoint::copy("relu-opt");
    let clean = checkpoint.metadata();
    let checkpoint =
        checkpoint.with("config.json", "eos_token_id", json!(2.0)).with("config.json", "ffn_dim", json!(32.0));
    for file in ["config.json", "vocab.json", "merges.txt", "tokenizer_config.json"].map(|file| checkpoint.path(file)) {
        fs::write(&file, format!("\u{feff}{}", fs::read_to_string(&file).unwrap().replace('\n', "\r\n"))).unwrap();
    }
    assert!(checkpoint.metadata() == clean);
}

#[test]
fn what_cannot_convert_is_refused_with_its_cause() {
    let settings = [
        ("llama", "model_type", json!("mamba"), "supported: llama, mistral"),
        ("llama", "hidden_size", json!("wide"), "hidden_size"),
        ("llama", "intermediate_size", json!(64), "its shape is [32, 64], but config.json implies [64, 64]"),
        ("llama", "num_hidden_layers", json!(1 << 30), "no tensor layers.2."),
        ("llama", "num_hidden_layers", json!(1), "has a tensor layers.1."),
        ("llama", "num_key_value_heads", json!(3), "key heads"),
        ("llama", "tie_word_embeddings", json!(false), "no tensor lm_head.weight"),
        ("llama", "rope_scaling", json!({"type": "longrope"}), "longrope"),
        ("llama", "rope_scaling", json!({"type": "yarn", "factor": 2, "beta_fast": 16}), "beta_fast"),
        ("llama", "hidden_act", json!("tanh"), "tanh"),
        ("llama", "quantization_config", json!({}), "already quantized"),
        ("falcon", "alibi", json!(true), "alibi"),
        ("relu-llama", "hidden_act", json!("silu"), "ReLU-family"),
        ("relu-llama", "model_type", json!("qwen2"), "PowerInfer's format has no qwen2"),
    ];
    for (name, key, value, cause) in settings {
        Checkpoint::copy(name).with("config.json", key, value).assert_refused(cause);
    }
    let escaping = json!({"a": "../model.safetensors"});
    Checkpoint::copy("llama").with("model.safetensors.index.json", "weight_map", escaping).assert_refused("outside");

    let mut unknown = Checkpoint::copy("qwen2").with("tokenizer.json", "pre_tokenizer", json!({"type": "Whitespace"}));
    unknown.assert_refused("--pre-tokenizer");
    unknown.options.pre_tokenizer = Some("no-such-name".into());
    unknown.assert_refused("no-such-name");
    unknown.options.pre_tokenizer = Some("gpt-4o".into());
    assert_eq!(unknown.metadata().text("tokenizer.ggml.pre").unwrap(), Some("gpt-4o"));

    let unpulled = Checkpoint::copy("qwen2");
    fs::write(unpulled.path("model.safetensors"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    unpulled.assert_refused("git lfs pull");
}

#[test]
fn a_damaged_file_is_an_error_or_a_valid_output_but_never_a_panic() {
    let mut rng = fastrand::Rng::with_seed(7);
    let files = [
        ("qwen2", "model.safetensors"),
        ("qwen2", "config.json"),
        ("mistral", "tokenizer.json"),
        ("relu-llama", "tokenizer.model"),
    ];
    for (name, file) in files {
        let checkpoint = Checkpoint::copy(name);
        let (original, mut refused) = (fs::read(checkpoint.path(file)).unwrap(), 0);
        for round in 0..40 {
            let mut bytes = original.clone();
            match round % 4 {
                0 => bytes.truncate(rng.usize(..bytes.len())),
                _ => bytes[rng.usize(..original.len().min(1500))] = rng.u8(b'0'..=b'9'),
            }
            fs::write(checkpoint.path(file), bytes).unwrap();
            match checkpoint.convert() {
                Ok(path) => assert!(!header(&path).tensors.is_empty()),
                Err(_) => refused += 1,
            }
        }
        assert!(refused >= 10, "{file}: {refused}");
    }
}
