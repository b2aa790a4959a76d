//! Seeded synthetic PowerInfer models, for tests and benchmarks. Their weights are random, so they measure speed and
//! not quality, but their sparsity is real:
//!
//! - Neuron `j` gets a firing probability `p` from a power law, and `t`, the normal quantile of `p`.
//! - The predictor's `fc1` is `[A; -A]`, so its hidden layer holds both halves of `z = A x`. Row `j` of `fc2` is
//!   `[w + m, -w + m]`, which scores `w.z + m sum|z|`. With `|w| = 1` and `m` in proportion to `t`, that is positive
//!   with probability `p` whatever the norm of `x`, although the predictor has no bias.
//! - The gate (or the only up matrix) is `w A` plus noise, so the predictor really predicts it. Its offset comes from
//!   the first 32 channels of the residual stream, which are constant and never written to.
//! - One base matrix for each role is encoded once; each layer is a permutation of its rows and blocks.

mod bases;
mod counts;
mod layout;
mod options;
mod statistics;
mod vocabulary;

pub use options::{Arch, Options};

use bases::Bases;
use hearth_base::gguf::{Magic, Metadata, Writer};
use hearth_base::sys::AtomicFile;
use hearth_base::{During, Progress, Result, ensure};
use layout::{Layout, Twin};
use std::io::Write;
use std::path::{Path, PathBuf};

/// An empty file that shows a folder of profiles to be ours to replace.
const MARK: &str = "synthetic";

/// The files that [`generate`] wrote.
#[derive(Clone, Debug)]
pub struct Written {
    pub sparse: PathBuf,
    /// The same weights as an ordinary GGUF file without predictors.
    pub dense: Option<PathBuf>,
}

/// Writes `synthetic.powerinfer.gguf`, `synthetic.dense.gguf` and `activation/activation_N.pt` into `folder`.
pub fn generate(folder: &Path, options: &Options, progress: Progress) -> Result<Written> {
    options.check()?;
    let (sparse, profile) = (folder.join("synthetic.powerinfer.gguf"), folder.join("activation"));
    let is_free = !profile.exists() || profile.join(MARK).exists();
    ensure!(is_free, "{} belongs to another model; choose a new folder", profile.display());
    let (tokenizer, vocab_size) = vocabulary::metadata(options)?;
    std::fs::create_dir_all(folder).during(|| format!("cannot create {}", folder.display()))?;

    let firing = statistics::power_law(options.ff, options.density, options.hot_share);
    let layout = Layout::new(options, vocab_size);
    let bases = (!options.header_only).then(|| Bases::new(options, vocab_size, &firing, progress)).transpose()?;
    let write = |path: &Path, twin| {
        let metadata = layout::metadata(options, twin, &tokenizer);
        write_model(path, twin, &metadata, &layout, bases.as_ref(), progress).during(|| path.display())
    };
    write(&sparse, Twin::Sparse)?;
    // llama.cpp has no OPT.
    let dense = (options.dense_twin && options.arch != Arch::Opt).then(|| folder.join("synthetic.dense.gguf"));
    if let Some(path) = &dense {
        write(path, Twin::Dense)?;
    }
    if options.profile {
        write_profile(&profile, &layout, &firing)?;
    } else if profile.exists() {
        // It would be taken for the new model's.
        std::fs::remove_dir_all(&profile).during(|| format!("cannot remove {}", profile.display()))?;
    }
    Ok(Written { sparse, dense })
}

fn write_model(
    path: &Path,
    twin: Twin,
    metadata: &Metadata,
    layout: &Layout,
    bases: Option<&Bases>,
    progress: Progress,
) -> Result<()> {
    let tensors: Vec<_> = layout.tensors.iter().filter(|tensor| tensor.only.is_none_or(|only| only == twin)).collect();
    let specs: Vec<_> = tensors.iter().map(|tensor| tensor.spec.clone()).collect();
    let (magic, stage) = match twin {
        Twin::Sparse => (Magic::PowerInfer, "writing the model"),
        Twin::Dense => (Magic::Gguf, "writing its dense twin"),
    };
    let mut file = AtomicFile::create(path)?;
    let mut writer = Writer::new(&mut file, magic, metadata, &specs)?;
    if let Some(bases) = bases {
        for (done, tensor) in tensors.iter().enumerate() {
            bases.emit(&tensor.source, &mut |bytes| writer.write(bytes))?;
            progress(stage, done as u64 + 1, tensors.len() as u64);
        }
        writer.finish()?;
    }
    file.commit()
}

fn write_profile(folder: &Path, layout: &Layout, firing: &[f32]) -> Result<()> {
    const TOKENS: f32 = 1e6;
    std::fs::create_dir_all(folder).during(|| format!("cannot create {}", folder.display()))?;
    AtomicFile::create(&folder.join(MARK))?.commit()?;
    for (layer, neurons) in layout.neurons.iter().enumerate() {
        let counts: Vec<_> = neurons.iter().map(|&neuron| (firing[neuron] * TOKENS).round()).collect();
        let mut file = AtomicFile::create(&folder.join(format!("activation_{layer}.pt")))?;
        file.write_all(&counts::torch_file(&counts))?;
        file.commit()?;
    }
    Ok(())
}
