//! Where Hearth's libraries are, and how to name them to the loader.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, io, process};

use hearth_base::{During, Result, ensure};
use hearth_versions::Version;

use super::abi;

pub struct Installation {
    pub lib: PathBuf,
}

impl Installation {
    pub fn find(chosen: Option<PathBuf>) -> Result<Self> {
        let lib = match chosen {
            Some(lib) => lib,
            None => env::current_exe()?.with_file_name("../lib"),
        };
        let found = Self { lib };
        ensure!(
            Version::all().any(|version| found.library(version).is_file()),
            "Hearth's libraries are not in {}. Install its wheel or its archive, or run `make install PREFIX=DIR` in \
             its source and use DIR/bin/hearth or --lib-dir DIR/lib",
            found.lib.display()
        );
        Ok(Self { lib: found.lib.canonicalize()? })
    }

    /// The same installation, under a name that the loader takes literally.
    pub fn for_loader(&self) -> Result<Self> {
        Ok(Self { lib: loader_name(&self.lib)?.into() })
    }

    pub fn folder(&self, version: Version) -> PathBuf {
        if version == Version::REFERENCE { self.lib.clone() } else { self.lib.join("hearth").join(version.name()) }
    }

    pub fn library(&self, version: Version) -> PathBuf {
        self.folder(version).join(abi::soname(version))
    }

    /// The files whose exports a program of that version sees. A thin adapter brings the library for 1.0 along.
    pub fn exporters(&self, version: Version) -> Vec<PathBuf> {
        let is_thin = ![Version::B9222, Version::REFERENCE].contains(&version);
        [version].into_iter().chain(is_thin.then_some(Version::REFERENCE)).map(|it| self.library(it)).collect()
    }

    /// The version that `file` serves, if it is one of these libraries.
    pub fn version_of(&self, file: &Path) -> Option<Version> {
        let is_libllama = file.file_name()?.as_encoded_bytes().starts_with(b"libllama.so");
        let folder = file.parent()?.canonicalize().ok().filter(|_| is_libllama)?;
        Version::all().find(|&version| self.folder(version).canonicalize().is_ok_and(|it| it == folder))
    }

    pub fn auditor(&self) -> Result<PathBuf> {
        let path = self.lib.join("hearth/libhearth_audit.so");
        ensure!(path.is_file(), "{} is missing; run `make install` again", path.display());
        Ok(path)
    }
}

/// A name for `path` that the loader takes literally. It splits its lists at spaces and colons, and expands `$LIB`.
///
/// Such a path is named through a descriptor, which stays open in the program that replaces this one.
fn loader_name(path: &Path) -> Result<OsString> {
    if !path.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Ok(path.into());
    }
    let opened = File::open(path).during(|| path.display())?;
    // SAFETY: the descriptor is open. Unlike the original, its copy is not closed by `exec`.
    #[expect(unsafe_code, reason = "the standard library cannot pass a descriptor on")]
    let kept = unsafe { libc::dup(opened.as_raw_fd()) };
    ensure!(kept >= 0, "cannot keep {} open: {}", path.display(), io::Error::last_os_error());
    Ok(format!("/proc/{}/fd/{kept}", process::id()).into())
}
