//! Writes every target's seeds, and the tiny models that the tests in `tests/hosts` use. Usage: samples FOLDER

use std::fs;
use std::path::PathBuf;

use hearth_fuzz::{TARGETS, models, vocabularies};

fn main() {
    hearth_base::log::set_sink(Some(std::sync::Arc::new(|_, _| {})));
    let root = PathBuf::from(std::env::args_os().nth(1).expect("usage: samples FOLDER"));
    let write = |name: String, bytes: Vec<u8>| {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    };
    for target in TARGETS {
        for (index, seed) in (target.seeds)().into_iter().enumerate() {
            write(format!("seeds/{}/{index}", target.name), seed);
        }
    }
    for arch in ["llama", "bert", "qwen35", "t5"] {
        write(format!("models/{arch}.gguf"), models::file(arch));
    }
    write("models/lora.gguf".into(), models::with_data(&models::adapter_header()));
    for (name, keys) in vocabularies::all() {
        write(format!("vocabularies/{name}.gguf"), models::keys_alone(keys));
    }
}
