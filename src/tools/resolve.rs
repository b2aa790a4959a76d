//! From what a user calls a model (a file, a folder or a hub name) to files on this machine.

use std::fs;
use std::path::{Path, PathBuf};

use hearth_base::{During, Progress, Result, VERSION, err};

use crate::convert::{self, Options};
use crate::hub::{Hub, ModelName, Want, user_cache};

/// The hub model that `model` names, or `None` if it is a path on this machine.
pub fn hub_name(model: &Path) -> Result<Option<ModelName>> {
    if model.exists() {
        return Ok(None);
    }
    // A mistyped path should neither wait on the network nor be sent there.
    let name = model.to_str().and_then(|text| text.parse::<ModelName>().ok());
    let name = name.filter(|name| !name.repository.ends_with(".gguf"));
    name.map(Some).ok_or_else(|| err!("{}: no such file or folder, and not a hub name (OWNER/NAME)", model.display()))
}

/// A GGUF file for `name`: the repository's own, or its checkpoint converted to F16 and kept.
/// Once converted, a model needs no network.
pub fn runnable(hub: &Hub, name: &ModelName, converted: &Path, progress: Progress) -> Result<PathBuf> {
    // A new version converts again, since it may have fixed the conversion.
    let path =
        |commit: &str| converted.join(format!("{}-{commit:.12}-v{VERSION}.gguf", name.repository.replace('/', "--")));
    if let Some(file) =
        hub.cached_commit(name).map(|commit| path(&commit)).filter(|file| name.tag.is_none() && file.is_file())
    {
        return Ok(file);
    }
    let snapshot = hub.fetch(name, Want::Runnable, progress)?;
    if let Some(file) = snapshot.gguf {
        return Ok(file);
    }
    let file = path(&snapshot.commit);
    fs::create_dir_all(converted).during(|| format!("cannot create {}", converted.display()))?;
    let options = Options { name: Some(name.model().into()), ..Options::default() };
    convert::convert(&snapshot.folder, &file, &options, progress)?;
    Ok(file)
}

/// The GGUF file that `model` means: itself, or a hub model, downloaded and converted if need be.
pub fn model_file(model: &Path, progress: Progress) -> Result<PathBuf> {
    match hub_name(model)? {
        Some(name) => runnable(&Hub::from_env()?, &name, &user_cache()?.join("hearth").join("converted"), progress),
        None if model.is_dir() => {
            Err(err!("{} is a folder; `hearth convert` makes a GGUF file of it", model.display()))
        }
        None => Ok(model.to_owned()),
    }
}
