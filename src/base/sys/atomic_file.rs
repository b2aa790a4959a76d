//! Output that appears whole or not at all.

use crate::{During, Result};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Writes beside the destination and renames on [`commit`](Self::commit). Dropping it first leaves nothing behind.
pub struct AtomicFile {
    file: BufWriter<NamedTempFile>,
    destination: PathBuf,
}

impl AtomicFile {
    pub fn create(destination: &Path) -> Result<Self> {
        let folder = destination.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        builder.prefix(".hearth-").suffix(".partial");
        // Temporary files are private by default; the result should follow the umask like any other file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder.tempfile_in(folder).during(|| format!("cannot write {}", destination.display()))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), destination: destination.to_owned() })
    }

    pub fn commit(self) -> Result<()> {
        let finish = || -> io::Result<()> {
            let file = self.file.into_inner().map_err(io::IntoInnerError::into_error)?;
            file.as_file().sync_all()?;
            file.persist(&self.destination).map(drop).map_err(|failure| failure.error)
        };
        finish().during(|| format!("cannot write {}", self.destination.display()))
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
