//! What a program and its shared libraries take from libllama.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use elf::ElfStream;
use elf::abi::{DT_SONAME, STB_WEAK};
use elf::endian::AnyEndian;
use hearth_base::{During, Result, ensure};

/// A shared library that a program needs.
pub struct Dependency {
    pub soname: String,
    /// The file that the loader would use, if it finds one.
    pub path: Option<PathBuf>,
}

impl Dependency {
    /// A library of which there is only the name.
    pub fn named(wanted: &Path) -> Self {
        Self { soname: wanted.file_name().unwrap_or_default().display().to_string(), path: None }
    }

    pub fn at(wanted: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read the SONAME of {}", wanted.display());
        let mut object = ElfStream::<AnyEndian, _>::open_stream(File::open(wanted)?).during(unreadable)?;
        let entry = object.dynamic().during(unreadable)?.and_then(|it| it.iter().find(|it| it.d_tag == DT_SONAME));
        let names = object.dynamic_symbol_table().during(unreadable)?;
        let soname = entry.zip(names).and_then(|(entry, (_, names))| names.get(entry.d_val() as usize).ok());
        Ok(Self { soname: soname.unwrap_or("libllama").to_owned(), path: Some(wanted.into()) })
    }

    /// What its file exports. That is nothing if there is only the name.
    fn exports(&self) -> Result<BTreeSet<String>> {
        let mut own = Symbols::default();
        self.path.iter().try_for_each(|path| own.add(path))?;
        Ok(own.exported)
    }

    /// Fails if it has a C function that `libraries` lack. A binding that finds functions by name may want any of them.
    pub fn check_covered_by(&self, libraries: &[PathBuf]) -> Result<()> {
        let mut own = self.exports()?;
        own.retain(|name| name.starts_with("llama_"));
        check_exported(&own, libraries, "its library has functions")
    }

    /// Whether this is Ollama's build, whose patches live in a namespace of their own.
    pub fn is_ollamas(&self) -> bool {
        self.exports().is_ok_and(|own| own.iter().any(|name| name.contains("llama_ollama_compat")))
    }
}

#[derive(Default)]
pub struct Linkage {
    pub libllama: Option<Dependency>,
    /// The symbols that nothing but libllama can supply.
    imports: BTreeSet<String>,
}

impl Linkage {
    /// A script or a static program has an empty linkage.
    pub fn of(program: &Path) -> Result<Self> {
        // `$ORIGIN` in an RPATH refers to the real file, not to a link to it.
        let program = program.canonicalize()?;
        let listing = Command::new("ldd").arg(&program).output().during(|| "cannot start ldd")?;
        let (libllama, others): (Vec<_>, Vec<_>) = String::from_utf8_lossy(&listing.stdout)
            .lines()
            .filter_map(parse_dependency)
            .partition(|dependency| dependency.soname.starts_with("libllama."));
        let Some(libllama) = libllama.into_iter().next() else { return Ok(Self::default()) };

        let mut all = Symbols::default();
        for file in others.into_iter().filter_map(|dependency| dependency.path).chain([program]) {
            all.add(&file)?;
        }
        // Others are left to the process that loads a plug-in, as Node's functions are for an addon.
        let own = libllama.exports()?;
        let mut imports = &all.imported - &all.exported;
        imports.retain(|name| name.contains("llama_") || own.contains(name));
        Ok(Self { libllama: Some(libllama), imports })
    }

    /// Refuses now what the loader would refuse later, possibly in the middle of a run.
    pub fn check_served_by(&self, libraries: &[PathBuf]) -> Result<()> {
        check_exported(&self.imports, libraries, "it uses symbols")
    }
}

fn check_exported(wanted: &BTreeSet<String>, libraries: &[PathBuf], subject: &str) -> Result<()> {
    let mut ours = Symbols::default();
    libraries.iter().try_for_each(|library| ours.add(library))?;
    let missing: Vec<_> = wanted.difference(&ours.exported).map(String::as_str).collect();
    ensure!(missing.is_empty(), "{subject} that Hearth does not serve: {}", missing.join(", "));
    Ok(())
}

/// Reads `libm.so.6 => /lib/libm.so.6 (0x7f00)` or `libm.so.6 => not found`.
fn parse_dependency(line: &str) -> Option<Dependency> {
    let (soname, place) = line.trim().split_once(" => ")?;
    Some(Dependency { soname: soname.to_owned(), path: place.rsplit_once(" (0x").map(|(path, _)| path.into()) })
}

/// The dynamic symbols of some files.
#[derive(Default)]
struct Symbols {
    imported: BTreeSet<String>,
    exported: BTreeSet<String>,
}

impl Symbols {
    fn add(&mut self, path: &Path) -> Result<()> {
        let unreadable = || format!("cannot read the symbols of {}", path.display());
        let file = File::open(path).during(unreadable)?;
        let mut object = ElfStream::<AnyEndian, _>::open_stream(file).during(unreadable)?;
        let Some((symbols, names)) = object.dynamic_symbol_table().during(unreadable)? else { return Ok(()) };
        for symbol in symbols {
            let name = names.get(symbol.st_name as usize).unwrap_or_default();
            if !symbol.is_undefined() {
                self.exported.insert(name.to_owned());
            } else if symbol.st_bind() != STB_WEAK {
                self.imported.insert(name.to_owned());
            }
        }
        Ok(())
    }
}
