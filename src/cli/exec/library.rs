//! `hearth library`: which of Hearth's libraries replaces a program's own.

use std::io::{self, Write};
use std::path::{self, PathBuf};

use hearth_base::{During, Result};

use super::abi;
use super::installation::Installation;
use super::linkage::Dependency;
use crate::terminal;

/// Print the folder of Hearth's library that replaces a libllama
#[derive(clap::Args)]
pub struct Args {
    /// The libllama that a program or a binding has now
    file: PathBuf,
    /// Where Hearth's libraries are installed [default: ../lib from this command]
    #[arg(long, value_name = "DIR")]
    lib_dir: Option<PathBuf>,
    /// For `abi::examine`.
    #[arg(long, hide = true)]
    describe: bool,
}

pub fn run(args: Args) -> Result<()> {
    let file = path::absolute(&args.file)?;
    if args.describe {
        return terminal::print(format_args!("\n{}\n", abi::describe(&file)?));
    }
    let installation = Installation::find(args.lib_dir)?;
    let served = Dependency::at(&file).and_then(|own| {
        let version = abi::choose(&own, None)?;
        own.check_covered_by(&installation.exporters(version)).map(|()| version)
    });
    let folder = installation.folder(served.during(|| args.file.display())?);
    Ok(io::stdout().write_all(&[folder.as_os_str().as_encoded_bytes(), b"\n"].concat())?)
}
