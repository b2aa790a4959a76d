//! `hearth exec`: runs a program that was built for llama.cpp on Hearth's library.
//!
//! If the program links libllama, ours is preloaded. The loader then takes it for the program's own, whose SONAME it
//! shares, before it looks at any RPATH. Any other program, and every child, gets the auditor in `src/audit`, which
//! asks [`resolve`].

mod abi;
mod installation;
pub mod library;
mod linkage;
mod probe;
#[path = "../../audit/protocol.rs"]
mod protocol;
mod resolve;

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use hearth::{Depth, LoadOptions, Model, Source};
use hearth_base::{During, Error, Result, ensure, err, log};
use hearth_versions::Version;

use crate::terminal;
use installation::Installation;
use linkage::Linkage;
use protocol::{FOR_CHILDREN, RESOLVER, SEPARATOR};

/// Under an auditor, glibc fixes the room for thread-local variables before it has seen the program's libraries, and
/// leaves too little for jemalloc and the like. This much still fits in the smallest thread's stack.
const STATIC_TLS: &str = "glibc.rtld.optional_static_tls=8192";

/// Run a program built for llama.cpp on Hearth's library
///
/// If Hearth cannot serve the program, or the model after its -m, it says why and the program runs on its own library.
#[derive(clap::Args)]
pub struct Args {
    /// The llama.cpp version to serve, for a program that has no libllama of its own to tell it from
    #[arg(long, value_parser = abi::parser())]
    abi: Option<Version>,
    /// Fail where the program would run on its own library
    #[arg(long)]
    strict: bool,
    /// Where Hearth's libraries are installed [default: ../lib from this command]
    #[arg(long, value_name = "DIR")]
    lib_dir: Option<PathBuf>,
    /// For the auditor: the words that follow are a library, and the objects that want it.
    #[arg(long, hide = true)]
    resolve: bool,
    /// For the auditor: the version whose folder is in `LLAMA_CPP_LIB_PATH`.
    #[arg(long, hide = true, value_parser = abi::parser())]
    python_abi: Option<Version>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let (name, arguments) = args.command.split_first().ok_or_else(|| err!("no program was given"))?;
    if let (true, Some(lib)) = (args.resolve, args.lib_dir.clone()) {
        return resolve::run(&args, &Installation { lib }, Path::new(name), arguments);
    }
    let (program, installation) = (find_program(Path::new(name))?, Installation::find(args.lib_dir.clone())?);
    let mut command = Command::new(&program);
    command.arg0(name).args(arguments);
    match check_model(arguments).and_then(|()| examine(&args, &installation, &program)) {
        Ok(preloaded) => swap(&args, &installation, preloaded, &mut command)?,
        Err(cause) => decline(&args, &program, cause)?,
    }
    Err(command.exec()).during(|| format!("cannot run {}", program.display()))
}

/// The version to preload, if the program links a library that has the same name as Hearth's.
fn examine(args: &Args, installation: &Installation, program: &Path) -> Result<Option<Version>> {
    let linkage = Linkage::of(program)?;
    let Some(needed) = &linkage.libllama else {
        ensure!(
            args.abi.is_some() || !args.strict,
            "it does not link libllama. If it loads the library while it runs, as Python does, leave out --strict or \
             name the version with --abi; a program with llama.cpp built in cannot use Hearth"
        );
        if args.abi.is_none() {
            terminal::note("hearth: the program does not link libllama, so Hearth answers only if it loads one");
        }
        return Ok(None);
    };
    let version = abi::choose(needed, args.abi)?;
    linkage.check_served_by(&installation.exporters(version))?;
    Ok(Some(version).filter(|&version| abi::soname(version) == needed.soname))
}

fn swap(args: &Args, installation: &Installation, preloaded: Option<Version>, command: &mut Command) -> Result<()> {
    let (ours, join) = (installation.for_loader()?, |words: Vec<OsString>| words.join(OsStr::new(SEPARATOR)));
    let before = |files: Vec<PathBuf>, list| {
        Vec::from_iter(files.into_iter().map(OsString::from).chain(env::var_os(list))).join(OsStr::new(":"))
    };
    let auditors = before(vec![ours.auditor()?], "LD_AUDIT");
    command.env("GLIBC_TUNABLES", before(vec![STATIC_TLS.into()], "GLIBC_TUNABLES"));
    if let Some(version) = preloaded {
        command.env("LD_PRELOAD", before(vec![ours.library(version), ours.auditor()?], "LD_PRELOAD"));
        command.env("LD_AUDIT", before(vec![], "LD_AUDIT"));
        command.env(FOR_CHILDREN, join(vec![before(vec![], "LD_PRELOAD"), auditors]));
    } else {
        command.env("LD_AUDIT", auditors);
    }
    let mut words = vec![env::current_exe()?.into(), "exec".into(), "--resolve".into(), "--lib-dir".into()];
    words.push(ours.lib.into());
    words.extend(args.abi.map(|version| format!("--abi={}", version.name()).into()));
    if let Some(version) = preloaded.or(args.abi) {
        words.push(format!("--python-abi={}", version.name()).into());
        // llama-cpp-python then needs no library of its own.
        command.env("LLAMA_CPP_LIB_PATH", installation.folder(version));
    }
    words.extend(args.strict.then_some("--strict").into_iter().chain(["--"]).map(OsString::from));
    command.env(RESOLVER, join(words));
    Ok(())
}

/// Says why a program keeps its own library, or with `--strict` fails for that reason.
fn decline(args: &Args, program: &Path, cause: Error) -> Result<()> {
    ensure!(!args.strict, "cannot run {}: {cause}", program.display());
    let line = format!("hearth: {} runs on its own library: {cause}", program.display());
    terminal::note(terminal::one_line(&line));
    Ok(())
}

/// Fails if the arguments name a GGUF file as the model, and Hearth would refuse it.
fn check_model(arguments: &[OsString]) -> Result<()> {
    let named = arguments.windows(2).filter(|pair| pair[0] == "-m" || pair[0] == "--model").map(|pair| &*pair[1]);
    let joined = arguments.iter().filter_map(|word| word.as_bytes().strip_prefix(b"--model=")).map(OsStr::from_bytes);
    let is_gguf = |path: &&Path| {
        let mut magic = [0; 4];
        path.is_file() && File::open(path).and_then(|mut it| it.read_exact(&mut magic)).is_ok() && magic == *b"GGUF"
    };
    // An override may mend the file.
    if arguments.iter().any(|word| word == "--override-kv") {
        return Ok(());
    }
    // The library will give its warnings itself.
    log::set_sink(Some(Arc::new(|_, _| ())));
    named.chain(joined).map(Path::new).filter(is_gguf).try_for_each(|path| {
        Model::load(Source::Path(path), LoadOptions { depth: Depth::Header, ..LoadOptions::default() }).map(drop)
    })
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
