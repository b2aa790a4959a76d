//! The Hugging Face cache's layout, so that we share downloads with its other clients.
//!
//! A repository's folder holds `blobs/ETAG` (contents), `snapshots/COMMIT/FILE` (links to them) and
//! `refs/REVISION` (the commit that a branch had when last seen).

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::name::{ModelName, is_digest};

/// One repository's part of the cache.
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, name: &ModelName) -> Self {
        let folder = format!("models--{}", name.repository.replace('/', "--"));
        Self { folder: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The commit that `revision` had at the last download.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = recorded.as_deref().map_or(revision, str::trim);
        (is_digest(commit, 40) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    pub fn record(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        create_parent(&path)?;
        fs::write(path, commit)
    }

    /// The files that a snapshot holds, named as the hub names them.
    pub fn files(&self, commit: &str) -> io::Result<Vec<String>> {
        let mut files = Vec::new();
        let mut folders = vec![(self.snapshot(commit), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type()?.is_dir() {
                    folders.push((entry.path(), name + "/"));
                } else if entry.path().is_file() {
                    files.push(name);
                }
            }
        }
        files.sort();
        Ok(files)
    }

    /// Waits until no other process is downloading this blob, and holds it until dropped.
    pub fn lock(&self, etag: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        fs::create_dir_all(self.folder.join("blobs"))?;
        let file = File::create(self.locks.join(format!("{etag}.lock")))?;
        file.lock()?;
        Ok(file)
    }

    /// Makes a downloaded blob appear in a snapshot.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(file);
        create_parent(&link)?;
        if link.is_file() {
            return Ok(());
        }
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
            if std::os::unix::fs::symlink(target, &link).is_ok() {
                return Ok(());
            }
        }
        // Where links are not to be had, the hub's own client also keeps the file in the snapshot.
        fs::rename(self.blob(etag), link)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
