//! The names of the parts of a split model.

use std::ffi::c_char;

use crate::{args, guard};

fn suffix(index: i32, count: i32) -> String {
    format!("-{:05}-of-{count:05}.gguf", i64::from(index) + 1)
}

/// Writes `PREFIX-00002-of-00004.gguf` for `split_no` 1 of 4. Returns its length, or 0 if it does
/// not fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_split_path(
    split_path: *mut c_char,
    maxlen: usize,
    path_prefix: *const c_char,
    split_no: i32,
    split_count: i32,
) -> i32 {
    // SAFETY: the caller's contract.
    guard("llama_split_path", 0, || unsafe {
        let prefix = args::short_str(path_prefix, "path_prefix")?.to_bytes();
        let path = [prefix, suffix(split_no, split_count).as_bytes()].concat();
        let length = args::write_text(&path, split_path, maxlen)?;
        Ok(if path.len() < maxlen { length } else { 0 })
    })
}

/// The inverse of `llama_split_path`. Returns the prefix's length, or 0 if the path is not that part's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_split_prefix(
    split_prefix: *mut c_char,
    maxlen: usize,
    split_path: *const c_char,
    split_no: i32,
    split_count: i32,
) -> i32 {
    // SAFETY: the caller's contract.
    guard("llama_split_prefix", 0, || unsafe {
        // A copy, in case the caller shortens its path in place.
        let path = args::short_str(split_path, "split_path")?.to_bytes().to_vec();
        match path.strip_suffix(suffix(split_no, split_count).as_bytes()) {
            Some(prefix) if !prefix.is_empty() => args::write_text(prefix, split_prefix, maxlen),
            _ => Ok(0),
        }
    })
}
