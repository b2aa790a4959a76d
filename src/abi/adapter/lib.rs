//! The exports in which a 0.x version of llama.cpp differs from 1.0, for any row of `hearth_versions`.
//!
//! As it stands, this crate is b9222's adapter, and is linked into that library. For each later row, `build.sh` makes a
//! *thin* library of it alone, which depends on `libllama.so.1`; the loader finds all other functions there. A thin
//! library has no standard library, so nothing here may allocate or panic.
//!
//! # Safety
//! The contract of every export is `hearth_capi`'s.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

#[cfg(thin)]
mod later;
mod params;
mod renamed;
mod retired;
mod sampler;

use std::ffi::c_void;

use hearth_versions::{EntryPoints, Version, entry_points_symbol};

#[cfg(not(thin))]
const VERSION: Version = Version::B9222;
#[cfg(thin)]
const VERSION: Version = Version::named(env!("HEARTH_ADAPTER_FOR")).unwrap();

// Only the C layer looks inside these.
pub type llama_model = c_void;
pub type llama_context = c_void;
pub type llama_vocab = c_void;
pub type llama_sampler = c_void;
pub type llama_batch_ext = c_void;
pub type gguf_context = c_void;
pub type FILE = c_void;

// SAFETY: this is the signature in `hearth_capi`, which the same compiler has built.
unsafe extern "Rust" {
    #[link_name = entry_points_symbol!()]
    safe fn entry_points() -> &'static EntryPoints;
}
