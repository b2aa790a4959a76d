//! Quantizing a model file.

use std::ffi::c_char;
use std::ptr::null;

use hearth_capi::enums::{GGML_TYPE_COUNT, LLAMA_FTYPE_MOSTLY_Q8_0, ggml_type, llama_ftype};
use hearth_capi::quantize::Request;
use hearth_capi::types::{llama_model_imatrix_data, llama_model_kv_override, llama_model_tensor_override};
use hearth_capi::{args, guard};

/// How `llama_model_quantize` chooses each tensor's type.
#[repr(C)]
pub struct llama_model_quantize_params {
    /// Zero or less uses every CPU.
    pub nthread: i32,
    pub ftype: llama_ftype,
    /// `GGML_TYPE_COUNT` leaves the choice to `ftype`.
    pub output_tensor_type: ggml_type,
    /// `GGML_TYPE_COUNT` leaves the choice to `ftype`.
    pub token_embedding_type: ggml_type,
    /// Accepts tensors that are already quantized.
    pub allow_requantize: bool,
    pub quantize_output_tensor: bool,
    /// Keeps every tensor's type.
    pub only_copy: bool,
    /// Gives the sensitive matrices no extra bits.
    pub pure: bool,
    /// Not supported: must be false.
    pub keep_split: bool,
    /// Logs the sizes and writes nothing.
    pub dry_run: bool,
    pub imatrix: *const llama_model_imatrix_data,
    pub kv_overrides: *const llama_model_kv_override,
    pub tt_overrides: *const llama_model_tensor_override,
    /// Not supported: must be NULL or start with -1.
    pub prune_layers: *const i32,
    /// Has no effect: rows are always encoded a few MiB at a time.
    pub max_buf_size: usize,
}

/// Q8_0 on every CPU.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_quantize_default_params() -> llama_model_quantize_params {
    llama_model_quantize_params {
        nthread: 0,
        ftype: LLAMA_FTYPE_MOSTLY_Q8_0,
        output_tensor_type: GGML_TYPE_COUNT,
        token_embedding_type: GGML_TYPE_COUNT,
        allow_requantize: false,
        quantize_output_tensor: true,
        only_copy: false,
        pure: false,
        keep_split: false,
        dry_run: false,
        imatrix: null(),
        kv_overrides: null(),
        tt_overrides: null(),
        prune_layers: null(),
        max_buf_size: 8 << 30,
    }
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
    guard("llama_model_quantize", 1, || unsafe {
        let params = args::reference(params, "params")?;
        let chosen = |id: ggml_type| (id < GGML_TYPE_COUNT).then_some(id);
        let request = Request {
            nthread: params.nthread,
            ftype: params.ftype,
            output_tensor_type: chosen(params.output_tensor_type),
            token_embedding_type: chosen(params.token_embedding_type),
            allow_requantize: params.allow_requantize,
            quantize_output_tensor: params.quantize_output_tensor,
            only_copy: params.only_copy,
            pure: params.pure,
            keep_split: params.keep_split,
            dry_run: params.dry_run,
            imatrix: params.imatrix,
            kv_overrides: params.kv_overrides,
            tt_overrides: params.tt_overrides,
            prune_layers: params.prune_layers,
        };
        request.run(fname_inp, fname_out).map(|()| 0)
    })
}
