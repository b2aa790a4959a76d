//! `hearth exec`: runs a program that was built for llama.cpp on Hearth's library.
//!
//! The library is preloaded. The loader then takes it for the program's own `libllama`, whose
//! SONAME it shares, before it looks at any RPATH.

mod abi;
mod linkage;

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hearth_base::{During, Result, ensure, err};

use abi::Abi;
use linkage::Linkage;

/// Run a program built for llama.cpp on Hearth's library
#[derive(clap::Args)]
pub struct Args {
    /// The llama.cpp version to serve, for a program that loads libllama while it runs
    #[arg(long)]
    abi: Option<Abi>,
    /// Where Hearth's libraries are installed [default: ../lib from this command]
    #[arg(long, value_name = "DIR")]
    lib_dir: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let (name, arguments) = args.command.split_first().ok_or_else(|| err!("no program was given"))?;
    let program = find_program(Path::new(name))?;
    let refusal = || format!("cannot run {}", program.display());

    let linkage = Linkage::of(&program).during(refusal)?;
    let abi = Abi::choose(&linkage, args.abi).during(refusal)?;
    let folder = library_folder(args.lib_dir, abi)?;
    let library = folder.join(abi.soname());
    linkage.check_served_by(&library).during(refusal)?;

    let mut preload = library.into_os_string();
    ensure!(
        !preload.as_encoded_bytes().iter().any(|byte| b" :".contains(byte)),
        "the loader cannot preload from a path with a space or a colon: {}",
        preload.display()
    );
    if let Some(others) = env::var_os("LD_PRELOAD") {
        preload.extend([":".into(), others]);
    }
    let mut command = Command::new(&program);
    // llama-cpp-python opens the library by its path, which preloading does not change.
    command.arg0(name).args(arguments).env("LD_PRELOAD", preload).env("LLAMA_CPP_LIB_PATH", folder);
    Err(command.exec()).during(refusal)
}

/// Resolves a name as a shell does.
fn find_program(name: &Path) -> Result<PathBuf> {
    let runnable =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if name.components().count() > 1 {
        return Some(name.to_owned()).filter(runnable).ok_or_else(|| err!("{} is not a program", name.display()));
    }
    let search = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&search).map(|folder| folder.join(name)).find(runnable);
    found.ok_or_else(|| err!("{} is not on PATH", name.display()))
}

fn library_folder(chosen: Option<PathBuf>, abi: Abi) -> Result<PathBuf> {
    let lib = match chosen {
        Some(lib) => lib,
        None => env::current_exe()?.with_file_name("../lib"),
    };
    let folder = lib.join(abi.folder());
    ensure!(
        folder.join(abi.soname()).is_file(),
        "Hearth's {} is not in {}. Run `make install PREFIX=DIR` in Hearth's source, then use DIR/bin/hearth or \
         --lib-dir DIR/lib",
        abi.soname(),
        folder.display()
    );
    Ok(folder.canonicalize()?)
}
