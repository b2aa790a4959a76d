//! What `hearth exec` and its auditor agree on. Both include this file.

/// Holds the command that says which library to load, and its arguments.
pub const RESOLVER: &str = "_HEARTH_RESOLVER";
/// Holds the values that `LD_PRELOAD` and `LD_AUDIT` are to have once the program has started.
pub const FOR_CHILDREN: &str = "_HEARTH_FOR_CHILDREN";
/// Stands between the words in both.
pub const SEPARATOR: &str = "\x1f";
/// The answer that no library may be loaded.
pub const REFUSAL: &str = "-";
