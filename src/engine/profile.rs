//! Activation profiles: for each unit of each layer, the share of tokens for which it is computed.

use crate::model::{Files, Source};
use hearth_base::gguf::{Magic, Metadata, TensorSpec, Writer};
use hearth_base::quant::DType;
use hearth_base::sys::Mapping;
use hearth_base::{During, Result, bail, ensure, err, info, torch, warn};
use std::io::Write;
use std::path::{Path, PathBuf};

/// One vector for each layer, empty for a layer without units.
pub type Heat = Vec<Vec<f32>>;

/// The key that says which layout a file's heat tensors follow, and the one layout that exists.
pub const VERSION_KEY: &str = "hearth.profile.version";
pub const VERSION: u32 = 1;

/// The F32 tensor that holds a layer's heat, in a profile or in the model itself.
pub fn tensor_name(layer: usize) -> String {
    format!("blk.{layer}.ffn_heat")
}

/// Where Hearth's own profile of a model is kept: the model's file name with `.profile` added.
pub fn path_beside(model: &Path) -> PathBuf {
    model.with_added_extension("profile")
}

/// Finds the profile of a model whose layers have `units` units each. It looks beside the model for Hearth's own,
/// then in the model, then for PowerInfer's. One that is unusable is logged and passed over.
pub fn load(model: &Files, units: &[usize]) -> Option<Heat> {
    if units.iter().all(|&count| count == 0) {
        return None;
    }
    let own = || {
        let path = model.paths.first().map(|path| path_beside(path)).filter(|path| path.exists())?;
        accept(path.display(), read_file(&path, units))
    };
    let embedded = || {
        model.metadata.get(VERSION_KEY)?;
        accept("the model file", read_tensors(model, units))
    };
    let powerinfer = || {
        let folder = Some(model.paths.first()?.with_file_name("activation")).filter(|folder| folder.exists())?;
        accept(folder.display(), read_counts(&folder, units))
    };
    own().or_else(embedded).or_else(powerinfer)
}

/// Writes a profile file.
pub fn write(out: impl Write, heat: &[Vec<f32>]) -> Result<()> {
    let mut metadata = Metadata::default();
    metadata.set("general.type", "profile");
    metadata.set(VERSION_KEY, VERSION);
    let layers = || heat.iter().enumerate().filter(|(_, heat)| !heat.is_empty());
    let spec = |layer, len| TensorSpec { name: tensor_name(layer), dtype: DType::F32, shape: vec![len] };
    let specs: Vec<_> = layers().map(|(layer, heat)| spec(layer, heat.len())).collect();
    let mut writer = Writer::new(out, Magic::Gguf, &metadata, &specs)?;
    for (_, heat) in layers() {
        writer.write(&heat.iter().flat_map(|share| share.to_le_bytes()).collect::<Vec<_>>())?;
    }
    writer.finish().map(drop)
}

fn accept(source: impl std::fmt::Display, heat: Result<Heat>) -> Option<Heat> {
    let used = |heat: Heat| {
        ensure!(heat.iter().flatten().any(|&share| share > 0.0), "nothing in it was ever active");
        Ok(heat)
    };
    let heat = heat.and_then(used);
    match &heat {
        Ok(_) => info!("using the activation profile in {source}"),
        Err(cause) => warn!("ignoring the activation profile in {source}: {cause}"),
    }
    heat.ok()
}

fn each_layer(units: &[usize], read: impl Fn(usize, usize) -> Result<Vec<f32>>) -> Result<Heat> {
    units
        .iter()
        .enumerate()
        .map(|(layer, &count)| if count == 0 { Ok(Vec::new()) } else { read(layer, count) })
        .collect()
}

fn read_file(path: &Path, units: &[usize]) -> Result<Heat> {
    read_tensors(&Files::open(Source::Path(path), true)?, units)
}

fn read_tensors(files: &Files, units: &[usize]) -> Result<Heat> {
    let version = files.metadata.int::<u32>(VERSION_KEY)?.ok_or_else(|| err!("it has no key {VERSION_KEY}"))?;
    ensure!(version == VERSION, "it has version {version}, and this release reads version {VERSION}");
    ensure!(files.tensor(&tensor_name(units.len())).is_none(), "it has more layers than the model's {}", units.len());
    each_layer(units, |layer, count| {
        let name = tensor_name(layer);
        let tensor = files.tensor(&name).ok_or_else(|| err!("tensor {name} is missing"))?;
        ensure!(tensor.spec.dtype == DType::F32 && tensor.spec.shape == [count], "{name} should be {count} F32 values");
        let bytes = tensor.data().ok_or_else(|| err!("the data of {name} is missing"))?;
        let heat: Vec<_> = bytes.as_chunks().0.iter().map(|&share| f32::from_le_bytes(share)).collect();
        ensure!(heat.iter().all(|share| (0.0..=1.0).contains(share)), "{name} has a value outside 0 to 1");
        Ok(heat)
    })
}

/// PowerInfer's files count activations over a corpus whose length they do not give. The hottest neuron of a model
/// fires for nearly every token, so its count stands in for that.
fn read_counts(folder: &Path, units: &[usize]) -> Result<Heat> {
    let mut heat = each_layer(units, |layer, count| {
        let name = format!("activation_{layer}.pt");
        layer_counts(&Mapping::open(&folder.join(&name))?, count).during(|| name)
    })?;
    let tokens = heat.iter().flatten().copied().filter(|count| count.is_finite()).fold(f32::MIN_POSITIVE, f32::max);
    // A count that overflowed its type, as F16 does at 65504, belongs to a neuron that is as hot as any.
    heat.iter_mut().flatten().for_each(|count| *count = (*count / tokens).min(1.0));
    Ok(heat)
}

fn layer_counts(file: &[u8], units: usize) -> Result<Vec<f32>> {
    let tensors = torch::read(file)?;
    let [tensor] = &tensors[..] else { bail!("it holds {} tensors, not one", tensors.len()) };
    ensure!(tensor.elements() == units, "it has {} counts for {units} neurons", tensor.elements());
    let counts = tensor.to_f32()?;
    ensure!(counts.iter().all(|&count| count >= 0.0), "a count is negative or not a number");
    Ok(counts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    const UNITS: [usize; 3] = [2, 0, 3];

    fn fixture(name: &str) -> Vec<u8> {
        fs::read(format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    fn heat(first: f32) -> Heat {
        vec![vec![first, 1.0], vec![], vec![0.0, 0.25, 0.75]]
    }

    fn written(heat: &[Vec<f32>]) -> Vec<u8> {
        let mut file = Vec::new();
        write(&mut file, heat).unwrap();
        file
    }

    fn parse(file: &[u8], units: &[usize]) -> Result<Heat> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("profile"), file).unwrap();
        read_file(&folder.path().join("profile"), units)
    }

    #[test]
    fn version_1_is_read_and_written() {
        let sample = fixture("version1.profile");
        assert_eq!(parse(&sample, &UNITS), Ok(heat(0.5)));
        assert_eq!(written(&heat(0.5)), sample);
    }

    #[test]
    fn a_profile_that_does_not_fit_says_why() {
        let failure = |file: &[u8], units: &[usize]| parse(file, units).unwrap_err().to_string();
        let mut file = written(&heat(0.5));
        assert!(failure(&file, &[2, 0, 4]).contains("should be 4 F32"));
        assert!(failure(&file, &[2, 1, 3]).contains("blk.1.ffn_heat is missing"));
        assert!(failure(&file, &[2, 0]).contains("more layers"));
        assert!(failure(&written(&heat(f32::NAN)), &UNITS).contains("outside 0 to 1"));
        let key = file.windows(VERSION_KEY.len()).position(|bytes| bytes == VERSION_KEY.as_bytes()).unwrap();
        file[key + VERSION_KEY.len() + size_of::<u32>()] = 2;
        assert!(failure(&file, &UNITS).contains("version 2"));
    }

    #[test]
    fn counts_that_do_not_fit_say_why() {
        let failure = |name, units| layer_counts(&fixture(name), units).unwrap_err().to_string();
        assert!(failure("torch/strided.pt", 10).contains("9 counts for 10"));
        assert!(failure("torch/int64.pt", 5).contains("negative"));
        assert!(failure("torch/state.pt", 6).contains("5 tensors"));
    }

    #[test]
    fn each_source_is_the_fallback_of_the_one_before() {
        let folder = tempfile::tempdir().unwrap();
        let (model, counts) = (folder.path().join("m.gguf"), folder.path().join("activation/activation_0.pt"));
        let first = |file: &[u8]| {
            fs::write(&model, file).unwrap();
            load(&Files::open(Source::Path(&model), true).unwrap(), &[9]).map(|heat| heat[0][0])
        };
        let (with_heat, without) = (written(&[vec![0.2; 9]]), fixture("opt.powerinfer.gguf"));
        assert_eq!(first(&without), None);

        fs::create_dir(counts.parent().unwrap()).unwrap();
        fs::write(&counts, fixture("torch/strided.pt")).unwrap();
        fs::write(folder.path().join("m.gguf.profile"), written(&[vec![0.1; 9]])).unwrap();
        assert_eq!(first(&with_heat), Some(0.1));
        fs::write(path_beside(&model), &with_heat[..40]).unwrap();
        assert_eq!(first(&with_heat), Some(0.2));
        assert_eq!(first(&without), Some(7.0 / 23.0));
        for bad in [&fixture("torch/strided.pt")[..900], &fixture("torch/foreign.pt")] {
            fs::write(&counts, bad).unwrap();
            assert_eq!(first(&without), None);
        }
    }
}
