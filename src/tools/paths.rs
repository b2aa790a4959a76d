//! Paths that a checkpoint or a hub names.

/// Whether joining `path` to a folder stays inside that folder, on every platform.
pub(crate) fn is_relative_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']))
}
