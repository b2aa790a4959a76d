//! Which version of llama.cpp a program needs.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use hearth_base::{During, Result, bail, ensure, err};
use hearth_versions::Version;

use super::linkage::Dependency;
use super::probe::Findings;

const SERVED: &str = "Hearth serves llama.cpp from b9180 to 1.0";
/// What [`describe`] says of a library that is no known version, if its structs have the sizes of 1.0's, and if not.
const SIZED_AS_REFERENCE: &str = "1.x";
const FOREIGN: &str = "foreign";

/// For `--abi`.
pub fn parser() -> impl TypedValueParser<Value = Version> {
    PossibleValuesParser::new(Version::all().map(Version::name))
        .try_map(|name| Version::named(&name).ok_or("no version"))
}

/// The name by which the loader knows Hearth's library.
pub fn soname(version: Version) -> &'static str {
    if version == Version::REFERENCE { "libllama.so.1" } else { "libllama.so.0" }
}

/// The version of the library that a program needs. `stated` must agree with it, and counts where it cannot be found out.
pub fn choose(needed: &Dependency, stated: Option<Version>) -> Result<Version> {
    let name = &needed.soname;
    let major = name.strip_prefix("libllama.so.");
    ensure!(matches!(major, None | Some("0" | "1")), "it needs {name}. {SERVED}");
    ensure!(!needed.is_ollamas(), "its {name} is Ollama's, which rewrites models as it loads them; Hearth does not");
    // Upstream keeps the layout throughout 1.x, though it may change a default.
    let is_1x = major == Some("1");
    let examined = needed.path.as_deref().ok_or_else(|| err!("its own {name} is missing")).and_then(examine);
    let version = match examined.as_deref().map(|word| (word, Version::named(word))) {
        Ok((_, Some(version))) => version,
        Ok((SIZED_AS_REFERENCE, _)) | Err(_) if is_1x => Version::REFERENCE,
        Ok(_) => bail!("its {name} is a build whose structs Hearth does not know. {SERVED}"),
        Err(cause) => stated.ok_or_else(|| err!("cannot tell which version it needs: {cause}"))?,
    };
    ensure!(stated.is_none_or(|stated| stated == version), "it needs {}, not the version in --abi", version.name());
    Ok(version)
}

/// Has another process [`describe`] the library, which may crash there or start threads.
fn examine(library: &Path) -> Result<String> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["library", "--describe", "--"]).arg(library).stdin(Stdio::null());
    // Its ggml lies beside it, and may be found only through the program's RPATH.
    let search = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    if let Ok(search) = env::join_paths(
        env::split_paths(&search).chain(library.parent().map(Into::into)).filter(|it| it != Path::new("")),
    ) {
        command.env("LD_LIBRARY_PATH", search);
    }
    let output = command.env_remove("LD_AUDIT").env_remove("LD_PRELOAD").output().during(|| "cannot start hearth")?;
    let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_owned();
    let cause = last_line(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        cause.strip_prefix("hearth: ").unwrap_or("its library crashed when it was examined")
    );
    Ok(last_line(&output.stdout))
}

/// One word for the library: its version's name, if it has one.
pub fn describe(library: &Path) -> Result<&'static str> {
    let findings = Findings::of(library)?;
    let otherwise = if findings.has_sizes_of(Version::REFERENCE) { SIZED_AS_REFERENCE } else { FOREIGN };
    Ok(findings.version().map_or(otherwise, Version::name))
}
