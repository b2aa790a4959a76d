//! How an adapter reaches what the C layer does not export under a name of 1.0.

use std::ffi::{c_char, c_void};

use crate::{Struct, Version};

/// A model, a context, a vocabulary, a sampler or a `FILE`.
type Handle = *mut c_void;
/// One of the structs, as the version lays it out.
type Params = *const c_void;
type Text = *const c_char;

/// The symbol of the function that returns the [`EntryPoints`]. It names the release, so that an adapter cannot be
/// loaded with another release's library, whose rows and entries may differ.
#[macro_export]
macro_rules! entry_points_symbol {
    () => {
        concat!(
            "libhearth_entry_points_",
            env!("CARGO_PKG_VERSION_MAJOR"),
            "_",
            env!("CARGO_PKG_VERSION_MINOR"),
            "_",
            env!("CARGO_PKG_VERSION_PATCH")
        )
    };
}

/// The bodies of an adapter's exports. The arguments and the contracts are those of `llama.h`.
#[repr(C)]
pub struct EntryPoints {
    pub write_defaults: unsafe fn(Version, Struct, *mut c_void),
    pub write_perf: unsafe fn(Version, Handle, *mut c_void),
    pub load_from_file: unsafe fn(Version, Text, Params) -> Handle,
    pub load_from_stream: unsafe fn(Version, Handle, Params) -> Handle,
    pub load_from_splits: unsafe fn(Version, *mut Text, usize, Params) -> Handle,
    pub load_from_metadata: unsafe fn(Version, Handle, Params) -> Handle,
    pub create_context: unsafe fn(Version, Handle, Params) -> Handle,
    pub quantize: unsafe fn(Version, Text, Text, Params) -> u32,
    pub set_unsized_state: unsafe fn(Handle, *const u8) -> usize,
    pub set_pre_norm: unsafe fn(Handle, bool, bool),
    pub pre_norm: unsafe fn(Handle) -> *mut f32,
    pub pre_norm_of: unsafe fn(Handle, i32) -> *mut f32,
    pub penalties: fn(i32, f32, f32, f32) -> Handle,
    pub dry: unsafe fn(Handle, f32, f32, i32, usize, *const Text, usize) -> Handle,
    pub grammar_after_words: GrammarAfterWords,
    pub dist: fn(Version, u32) -> Handle,
    pub top_n_sigma: fn(Version, f32) -> Handle,
    pub architecture_id: unsafe fn(Version, *const c_void) -> i32,
}

type GrammarAfterWords = unsafe fn(Handle, Text, Text, *const Text, usize, *const i32, usize) -> Handle;
