//! What `hearth convert` reads: zip and pickle, safetensors, and the configuration and tokenizer files.
//!
//! The first byte picks a file of one of the fixtures' checkpoints, and the rest replaces it.

use std::fs;
use std::path::{Path, PathBuf};

use hearth::{Depth, LoadOptions, Model, Source};
use hearth_base::torch;
use hearth_tools::convert::{Options, convert};

use crate::host;

/// A lone PyTorch file, which is only read. Converting is much slower, so half of all first bytes mean this.
const TORCH: u8 = 0x80;

const FILES: [(&str, &str); 12] = [
    ("qwen2", "model.safetensors"),
    ("qwen3", "config.json"),
    ("falcon", "config.json"),
    ("falcon", "tokenizer.json"),
    ("llama", "config.json"),
    ("llama", "model.safetensors.index.json"),
    ("mistral", "tokenizer.json"),
    ("relu-llama", "tokenizer.model"),
    ("relu-opt", "config.json"),
    ("relu-opt", "vocab.json"),
    ("relu-opt", "merges.txt"),
    ("relu-opt", "tokenizer_config.json"),
];

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures")
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|path| path.is_file());
    files.sort();
    files
}

fn original(checkpoint: &str, name: &str) -> Vec<u8> {
    fs::read(fixtures().join("checkpoints").join(checkpoint).join(name)).unwrap()
}

/// A safetensors file's JSON and its data.
fn split(file: &[u8]) -> (&[u8], &[u8]) {
    let (len, rest) = file.split_first_chunk().unwrap();
    rest.split_at(u64::from_le_bytes(*len) as usize)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let replaced = FILES.into_iter().zip(0..).map(|((checkpoint, name), index)| {
        let file = original(checkpoint, name);
        [&[index][..], if name.ends_with("safetensors") { split(&file).0 } else { &file }].concat()
    });
    let pickles = files_in(&fixtures().join("torch")).into_iter().map(|path| fs::read(path).unwrap());
    replaced.chain(pickles.filter(|file| read_torch(file)).map(|file| [&[TORCH], &file[..]].concat())).collect()
}

pub fn run(input: &[u8]) -> bool {
    let [kind, rest @ ..] = input else { return false };
    if *kind >= TORCH {
        return read_torch(rest);
    }
    let (checkpoint, name) = FILES[usize::from(*kind) % FILES.len()];
    let (source, folder) =
        (fixtures().join("checkpoints").join(checkpoint), host::scratch(&format!("{checkpoint}-{name}")));
    if fs::create_dir(&folder).is_ok() {
        files_in(&source).iter().for_each(|file| _ = fs::copy(file, folder.join(file.file_name().unwrap())).unwrap());
    }
    let file = match rest {
        [b'{', ..] if name.ends_with("safetensors") => {
            [&(rest.len() as u64).to_le_bytes(), rest, split(&original(checkpoint, name)).1].concat()
        }
        _ => rest.to_vec(),
    };
    fs::write(folder.join(name), file).unwrap();
    let predictors = Some(source.join("predictors")).filter(|folder| folder.exists());
    let output = host::scratch("converted.gguf");
    let converted = convert(&folder, &output, &Options { predictors, ..Options::default() }, &|_, _, _| {}).is_ok();
    let options = LoadOptions { depth: Depth::Shapes, ..Default::default() };
    converted && Model::load(Source::Path(&output), options).is_ok()
}

fn read_torch(file: &[u8]) -> bool {
    let Ok(tensors) = torch::read(file) else { return false };
    for tensor in tensors.iter().take(8) {
        assert_eq!(tensor.to_f32().unwrap().len(), tensor.elements());
    }
    true
}
