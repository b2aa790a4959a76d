//! Answers the auditor, which asks what to load whenever the loader looks for a libllama.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hearth_base::{Error, Result};
use hearth_versions::Version;

use super::installation::Installation;
use super::linkage::{Dependency, Linkage};
use super::protocol::REFUSAL;
use super::{Args, abi, check_model, decline};
use crate::terminal;

/// Prints the file to load for `wanted`, which may be `wanted` itself. `objects` are the program, and the library that
/// asks if it is another.
pub fn run(args: &Args, installation: &Installation, wanted: &Path, objects: &[OsString]) -> Result<()> {
    let objects = Vec::from_iter(objects.iter().map(Path::new));
    let is_named = |name| wanted.file_name() == Some(OsStr::new(name));
    let answer = if let Some(version) = objects.iter().find_map(|object| installation.version_of(object)) {
        // A thin adapter wants the rest of Hearth, or one of the wheel's stand-ins for a link wants its target.
        installation.library(if is_named(abi::soname(Version::REFERENCE)) { Version::REFERENCE } else { version })
    } else if let Some(version) = installation.version_of(wanted) {
        let was_sent_here = args.python_abi == Some(version) && is_named("libllama.so");
        let own = objects.first().filter(|_| was_sent_here).and_then(|program| library_of_python_binding(program));
        own.map_or_else(|| wanted.to_owned(), |own| replacement(args, installation, &own, &objects))
    } else {
        replacement(args, installation, wanted, &objects)
    };
    Ok(io::stdout().write_all(answer.as_os_str().as_bytes())?)
}

fn replacement(args: &Args, installation: &Installation, wanted: &Path, objects: &[&Path]) -> PathBuf {
    let is_path = wanted.components().count() > 1;
    let exists = is_path && wanted.exists();
    let ours = || {
        let mut needed = if exists { Dependency::at(wanted)? } else { Dependency::named(wanted) };
        let linkages = objects.iter().map(|object| Linkage::of(object)).collect::<Result<Vec<_>>>()?;
        let linked = linkages.iter().find_map(|it| it.libllama.as_ref().filter(|it| it.soname == needed.soname));
        needed.path = needed.path.or_else(|| linked?.path.clone());
        // A bare `libllama.so.0` that the program opens itself is judged by the file that the loader finds for it, and
        // by `--abi` only once the loader has come to the system's folders without finding one.
        let stated =
            args.abi.filter(|_| is_path || linked.is_some() || needed.soname == abi::soname(Version::REFERENCE));
        let version = abi::choose(&needed, stated)?;
        let exporters = installation.exporters(version);
        linkages.iter().try_for_each(|linkage| linkage.check_served_by(&exporters))?;
        if linked.is_none() && stated.is_none() {
            needed.check_covered_by(&exporters)?;
        }
        // A script or a server may have chosen the model since `hearth exec` started it.
        check_model(&command_line())?;
        Ok::<_, Error>(installation.library(version))
    };
    match ours() {
        Ok(library) => library,
        // The loader goes on to look for a bare name, and asks again about any file that it finds.
        Err(_) if !exists => wanted.to_owned(),
        Err(cause) => match decline(args, objects.first().unwrap_or(&wanted), cause) {
            Ok(()) => wanted.to_owned(),
            Err(refusal) => {
                terminal::note(terminal::one_line(&format!("hearth: {refusal}")));
                REFUSAL.into()
            }
        },
    }
}

/// The library inside llama-cpp-python, if the asking process is Python and has one.
///
/// `LLAMA_CPP_LIB_PATH` sends that binding straight to Hearth, so its own library, which shows its layout, would never be seen.
fn library_of_python_binding(program: &Path) -> Option<PathBuf> {
    const FIND: &str = "import importlib.util as u, os; \
        os.write(1, os.fsencode(u.find_spec('llama_cpp').submodule_search_locations[0]))";
    program.file_name().filter(|name| name.as_bytes().starts_with(b"python"))?;
    // Unlike the program's real path, its first argument tells which virtual environment it is in.
    let output = Command::new(command_line().first()?).args(["-c", FIND]).stdin(Stdio::null()).output().ok()?;
    let library = PathBuf::from(OsString::from_vec(output.stdout)).join("lib/libllama.so");
    Some(library).filter(|it| output.status.success() && it.is_file())
}

/// That of the asking process.
fn command_line() -> Vec<OsString> {
    let words = fs::read(format!("/proc/{}/cmdline", parent_id())).unwrap_or_default();
    words.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).to_owned()).collect()
}
