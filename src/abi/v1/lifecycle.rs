//! The exports that take or return a parameter struct by value. The shared structs are this version's.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

use hearth_capi::adapter::{self, llama_adapter_lora};
use hearth_capi::args;
use hearth_capi::context::params::llama_context_params;
use hearth_capi::context::perf::{self, llama_perf_context_data};
use hearth_capi::context::{self, llama_context, with_context};
use hearth_capi::ggml::gguf_context;
use hearth_capi::model::params::llama_model_params;
use hearth_capi::model::{self, llama_model, with_model};
use hearth_capi::unserved::llama_model_set_tensor_data_t;
use libc::FILE;

/// Maps the file, and offloads as much as fits.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_default_params() -> llama_model_params {
    llama_model_params::default()
}

/// One sequence of 512 tokens on 4 threads.
#[unsafe(no_mangle)]
pub extern "C" fn llama_context_default_params() -> llama_context_params {
    llama_context_params::default()
}

/// Loads a GGUF or PowerInfer file, or a split model whose first part is named `NAME-00001-of-0000N.gguf`. Returns
/// NULL on failure. A mapped file must not shrink while the model lives.
/// Unlike upstream, it loads only the architectures and tokenizers that Hearth serves, and uses no device but NVIDIA's
/// and AMD's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file(
    path_model: *const c_char,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { model::load_from_file(path_model, &params) }
}

/// Loads the model that starts at the stream's position, or returns NULL. The stream may be closed afterwards.
/// Unlike upstream, it loads only the architectures and tokenizers that Hearth serves, and uses no device but NVIDIA's
/// and AMD's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file_ptr(
    file: *mut FILE,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { model::load_from_stream(file, &params) }
}

/// Loads a split model from all its parts, in order and under any names, or returns NULL.
/// Unlike upstream, it loads only the architectures and tokenizers that Hearth serves, and uses no device but NVIDIA's
/// and AMD's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_splits(
    paths: *mut *const c_char,
    n_paths: usize,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { model::load_from_splits(paths, n_paths, &params) }
}

/// Describes the model that `metadata` is the header of, or returns NULL. It and its contexts report their sizes.
/// Unlike upstream, it needs `no_alloc`: weights cannot come from a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_init_from_user(
    metadata: *mut gguf_context,
    _set_tensor_data: llama_model_set_tensor_data_t,
    _user_data: *mut c_void,
    params: llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    unsafe { model::load_from_metadata(metadata, &params) }
}

/// Loads the LoRA adapter that starts at the stream's position, or returns NULL.
/// Unlike upstream, the file has the same limits on its keys and tensors as a model's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_lora_init_from_file_ptr(
    model: *mut llama_model,
    file: *mut FILE,
) -> *mut llama_adapter_lora {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_adapter_lora_init_from_file_ptr", model, null_mut(), |model| {
            args::with_stream(file, |source| adapter::load(model, source))
        })
    }
}

/// Creates a context, or returns NULL. Ask `llama_n_ctx` and its kin for the sizes that are really in force.
/// Unlike upstream, it ignores backend samplers, shows `cb_eval` only matrix products and the results of layers, and
/// runs multi-token prediction on the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_init_from_model(
    model: *mut llama_model,
    params: llama_context_params,
) -> *mut llama_context {
    // SAFETY: the caller's contract.
    unsafe { context::create(model, &params) }
}

/// Whether a token attends only to earlier ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_causal_attn(ctx: *const llama_context) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_get_causal_attn", ctx, false, |context| Ok(context.is_causal())) }
}

/// The context's times and token counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_context(ctx: *const llama_context) -> llama_perf_context_data {
    // SAFETY: the caller's contract.
    unsafe { perf::data(ctx) }
}
