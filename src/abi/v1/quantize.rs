//! Quantizing a model file.

use std::ffi::c_char;

use hearth_capi::enums::GGML_TYPE_COUNT;
use hearth_capi::quantize::{self, llama_model_quantize_params};

/// Q8_0 on every CPU.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_quantize_default_params() -> llama_model_quantize_params {
    llama_model_quantize_params::default()
}

/// Rewrites a GGUF or PowerInfer file in other types. Returns 0, or 1 with no output left behind.
/// Unlike upstream, it writes no type below 4 bits and no IQ or MXFP4 type, and refuses `keep_split` and `prune_layers`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_quantize(
    fname_inp: *const c_char,
    fname_out: *const c_char,
    params: *const llama_model_quantize_params,
) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { quantize::run(fname_inp, fname_out, params.as_ref(), GGML_TYPE_COUNT) }
}
