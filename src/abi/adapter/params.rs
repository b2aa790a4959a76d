//! The exports that take or return one of the structs whose layout depends on the version.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use hearth_versions::Struct;

use crate::{FILE, VERSION, entry_points, gguf_context, llama_context, llama_model};

/// Stands for a struct of this many words. Beyond 32 bytes, only its size decides how it is passed.
#[repr(C)]
pub struct Opaque<const WORDS: usize>([MaybeUninit<usize>; WORDS]);

const fn words(of: Struct) -> usize {
    VERSION.size(of) / size_of::<usize>()
}

pub type llama_model_params = Opaque<{ words(Struct::Model) }>;
pub type llama_context_params = Opaque<{ words(Struct::Context) }>;
pub type llama_model_quantize_params = Opaque<{ words(Struct::Quantize) }>;
pub type llama_perf_context_data = Opaque<{ words(Struct::Perf) }>;

impl<const WORDS: usize> Opaque<WORDS> {
    fn filled_by(write: impl FnOnce(*mut c_void)) -> Self {
        let mut result = Self([MaybeUninit::uninit(); WORDS]);
        write((&raw mut result).cast());
        result
    }

    fn address(&self) -> *const c_void {
        (&raw const *self).cast()
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_model_default_params() -> llama_model_params {
    // SAFETY: the result has the size of this version's struct.
    Opaque::filled_by(|out| unsafe { (entry_points().write_defaults)(VERSION, Struct::Model, out) })
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_context_default_params() -> llama_context_params {
    // SAFETY: the result has the size of this version's struct.
    Opaque::filled_by(|out| unsafe { (entry_points().write_defaults)(VERSION, Struct::Context, out) })
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_model_quantize_default_params() -> llama_model_quantize_params {
    // SAFETY: the result has the size of this version's struct.
    Opaque::filled_by(|out| unsafe { (entry_points().write_defaults)(VERSION, Struct::Quantize, out) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_context(ctx: *const llama_context) -> llama_perf_context_data {
    // SAFETY: the caller's contract, and the result has the size of this version's struct.
    Opaque::filled_by(|out| unsafe { (entry_points().write_perf)(VERSION, ctx.cast_mut(), out) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file(
    path: *const c_char,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().load_from_file)(VERSION, path, params.address()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file_ptr(
    file: *mut FILE,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().load_from_stream)(VERSION, file, params.address()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_splits(
    paths: *mut *const c_char,
    count: usize,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().load_from_splits)(VERSION, paths, count, params.address()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_init_from_user(
    metadata: *mut gguf_context,
    _set_tensor_data: *const c_void,
    _user_data: *mut c_void,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().load_from_metadata)(VERSION, metadata, params.address()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_init_from_model(
    model: *mut llama_model,
    params: llama_context_params,
) -> *mut llama_context {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().create_context)(VERSION, model, params.address()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_quantize(
    fname_inp: *const c_char,
    fname_out: *const c_char,
    params: *const llama_model_quantize_params,
) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().quantize)(VERSION, fname_inp, fname_out, params.cast()) }
}
