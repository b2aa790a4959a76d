//! PowerInfer's activation predictors: a folder with one `model_N.pt` per layer.

use std::path::Path;

use hearth::quantize::Source;
use hearth_base::gguf::Metadata;
use hearth_base::{During, Result, ensure, err};

use super::checkpoint::open_file;
use super::config::{Config, read_json};
use super::hparams::Sizes;
use super::tensors::plain_source;

/// Each layer's `fc1` and `fc2`. The folder's threshold, if it gives one, goes into `metadata`.
pub(super) fn read(folder: &Path, sizes: &Sizes, metadata: &mut Metadata) -> Result<Vec<Source<'static>>> {
    if let Some(threshold) = Config(&read_json(&folder.join("config.json"))?).number(&["sparse_threshold"])? {
        metadata.set("powerinfer.sparse_threshold", threshold);
    }
    let path = |layer: u32| folder.join(format!("model_{layer}.pt"));
    ensure!(!path(sizes.layers).exists(), "{} has predictors for more than {} layers", folder.display(), sizes.layers);

    let mut sources = Vec::new();
    for layer in 0..sizes.layers {
        let path = path(layer);
        let mut tensors = open_file(&path)?;
        let mut take = |name: &str, shape| {
            let tensor = tensors.remove(name).ok_or_else(|| err!("{} has no {name}", path.display()))?;
            plain_source(format!("blk.{layer}.{name}"), tensor, shape).during(|| format!("{}: {name}", path.display()))
        };
        let first = take("fc1.weight", [None, Some(sizes.embd as usize)])?;
        let second = take("fc2.weight", [Some(sizes.ff as usize), Some(first.spec.shape[1])])?;
        if let Some(name) = tensors.keys().next() {
            return Err(err!("{} has a tensor {name}, for which PowerInfer's format has no place", path.display()));
        }
        sources.extend([first, second]);
    }
    Ok(sources)
}
