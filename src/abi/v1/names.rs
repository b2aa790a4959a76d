//! The API's version, and the names of enum values.

use std::ffi::{CStr, c_char};

use hearth_base::err;
use hearth_capi::enums::*;
use hearth_capi::{args, guard, names};

const LOAD_MODES: [(llama_load_mode, &CStr); 6] = [
    (LLAMA_LOAD_MODE_AUTO, c"auto"),
    (LLAMA_LOAD_MODE_NONE, c"none"),
    (LLAMA_LOAD_MODE_MMAP, c"mmap"),
    (LLAMA_LOAD_MODE_MLOCK, c"mlock"),
    (LLAMA_LOAD_MODE_MMAP_MLOCK, c"mmap+mlock"),
    (LLAMA_LOAD_MODE_DIRECT_IO, c"dio"),
];

/// The version of the llama.cpp API that is served. `hearth_version` gives Hearth's own.
#[unsafe(no_mangle)]
pub extern "C" fn llama_version() -> *const c_char {
    c"1.0.0-dev".as_ptr()
}

/// A file type's name, such as "Q8_0" or "Q4_K - Medium".
#[unsafe(no_mangle)]
pub extern "C" fn llama_ftype_name(ftype: llama_ftype) -> *const c_char {
    names::ftype_name(ftype).as_ptr()
}

/// A load mode's name, or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn llama_load_mode_name(load_mode: llama_load_mode) -> *const c_char {
    guard("llama_load_mode_name", c"unknown".as_ptr(), || {
        let entry = LOAD_MODES.iter().find(|(mode, _)| *mode == load_mode);
        entry.map(|(_, name)| name.as_ptr()).ok_or_else(|| err!("{load_mode} is not a llama_load_mode"))
    })
}

/// The inverse of `llama_load_mode_name`. An unknown name gives `LLAMA_LOAD_MODE_AUTO`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_load_mode_from_str(name: *const c_char) -> llama_load_mode {
    guard("llama_load_mode_from_str", LLAMA_LOAD_MODE_AUTO, || {
        // SAFETY: the caller's contract.
        let name = unsafe { args::short_str(name, "name") }?;
        let entry = LOAD_MODES.iter().find(|(_, known)| *known == name);
        entry.map(|(mode, _)| *mode).ok_or_else(|| err!("unknown load mode {name:?}"))
    })
}
