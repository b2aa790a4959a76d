//! The structs that this version lays out differently, and their conversions to and from the shared ones.

use std::ffi::c_void;

use hearth_capi::context::params::{self as shared_context, llama_sampler_seq_config};
use hearth_capi::context::perf;
use hearth_capi::enums::*;
use hearth_capi::ggml::{ggml_abort_callback, ggml_backend_dev_t, ggml_backend_sched_eval_callback};
use hearth_capi::model::params as shared_model;
use hearth_capi::quantize as shared_quantize;
use hearth_capi::types::*;

#[repr(C)]
pub struct llama_model_params {
    pub devices: *mut ggml_backend_dev_t,
    pub tensor_buft_overrides: *const llama_model_tensor_buft_override,
    pub n_gpu_layers: i32,
    pub split_mode: llama_split_mode,
    pub main_gpu: i32,
    pub tensor_split: *const f32,
    pub progress_callback: llama_progress_callback,
    pub progress_callback_user_data: *mut c_void,
    pub kv_overrides: *const llama_model_kv_override,
    pub vocab_only: bool,
    pub use_mmap: bool,
    pub use_direct_io: bool,
    pub use_mlock: bool,
    pub check_tensors: bool,
    pub use_extra_bufts: bool,
    pub no_host: bool,
    pub no_alloc: bool,
}

#[repr(C)]
pub struct llama_context_params {
    pub n_ctx: u32,
    pub n_batch: u32,
    pub n_ubatch: u32,
    pub n_seq_max: u32,
    pub n_rs_seq: u32,
    pub n_threads: i32,
    pub n_threads_batch: i32,
    pub ctx_type: llama_context_type,
    pub rope_scaling_type: llama_rope_scaling_type,
    pub pooling_type: llama_pooling_type,
    pub attention_type: llama_attention_type,
    pub flash_attn_type: llama_flash_attn_type,
    pub rope_freq_base: f32,
    pub rope_freq_scale: f32,
    pub yarn_ext_factor: f32,
    pub yarn_attn_factor: f32,
    pub yarn_beta_fast: f32,
    pub yarn_beta_slow: f32,
    pub yarn_orig_ctx: u32,
    pub defrag_thold: f32,
    pub cb_eval: ggml_backend_sched_eval_callback,
    pub cb_eval_user_data: *mut c_void,
    pub type_k: ggml_type,
    pub type_v: ggml_type,
    pub abort_callback: ggml_abort_callback,
    pub abort_callback_data: *mut c_void,
    pub embeddings: bool,
    pub offload_kqv: bool,
    pub no_perf: bool,
    pub op_offload: bool,
    pub swa_full: bool,
    pub kv_unified: bool,
    pub samplers: *mut llama_sampler_seq_config,
    pub n_samplers: usize,
}

#[repr(C)]
pub struct llama_model_quantize_params {
    pub nthread: i32,
    pub ftype: llama_ftype,
    pub output_tensor_type: ggml_type,
    pub token_embedding_type: ggml_type,
    pub allow_requantize: bool,
    pub quantize_output_tensor: bool,
    pub only_copy: bool,
    pub pure: bool,
    pub keep_split: bool,
    pub dry_run: bool,
    pub imatrix: *const llama_model_imatrix_data,
    pub kv_overrides: *const llama_model_kv_override,
    pub tt_overrides: *const llama_model_tensor_override,
    pub prune_layers: *const i32,
}

#[repr(C)]
pub struct llama_perf_context_data {
    pub t_start_ms: f64,
    pub t_load_ms: f64,
    pub t_p_eval_ms: f64,
    pub t_eval_ms: f64,
    pub n_p_eval: i32,
    pub n_eval: i32,
    pub n_reused: i32,
}

/// Defines `Default` and `shared` from one list of the fields that both versions have.
macro_rules! in_common {
    ($own:ident { $($only:ident: $default:expr),* } with $module:ident: $($field:ident),+) => {
        impl Default for $own {
            fn default() -> Self {
                let shared = $module::$own::default();
                Self { $($only: $default,)* $($field: shared.$field),+ }
            }
        }

        impl $own {
            /// The common fields, with defaults for the rest.
            pub fn shared(&self) -> $module::$own {
                $module::$own { $($field: self.$field,)+ ..Default::default() }
            }
        }
    };
}

in_common! {
    llama_model_params { use_mmap: true, use_direct_io: false, use_mlock: false } with shared_model:
    devices, tensor_buft_overrides, n_gpu_layers, split_mode, main_gpu, tensor_split, progress_callback,
    progress_callback_user_data, kv_overrides, vocab_only, check_tensors, use_extra_bufts, no_host, no_alloc
}

in_common! {
    llama_context_params { defrag_thold: -1.0 } with shared_context:
    n_ctx, n_batch, n_ubatch, n_seq_max, n_rs_seq, n_threads, n_threads_batch, ctx_type, rope_scaling_type,
    pooling_type, attention_type, flash_attn_type, rope_freq_base, rope_freq_scale, yarn_ext_factor,
    yarn_attn_factor, yarn_beta_fast, yarn_beta_slow, yarn_orig_ctx, cb_eval, cb_eval_user_data, type_k, type_v,
    abort_callback, abort_callback_data, embeddings, offload_kqv, no_perf, op_offload, swa_full, kv_unified,
    samplers, n_samplers
}

in_common! {
    llama_model_quantize_params {} with shared_quantize:
    nthread, ftype, output_tensor_type, token_embedding_type, allow_requantize, quantize_output_tensor, only_copy,
    pure, keep_split, dry_run, imatrix, kv_overrides, tt_overrides, prune_layers
}

impl llama_model_params {
    /// These parameters with their three flags as a load mode.
    pub fn for_loading(&self) -> shared_model::llama_model_params {
        let load_mode = match (self.use_mmap && !self.use_direct_io, self.use_mlock) {
            (true, false) => LLAMA_LOAD_MODE_MMAP,
            (true, true) => LLAMA_LOAD_MODE_MMAP_MLOCK,
            (false, false) => LLAMA_LOAD_MODE_NONE,
            (false, true) => LLAMA_LOAD_MODE_MLOCK,
        };
        shared_model::llama_model_params { load_mode, ..self.shared() }
    }
}

impl From<perf::llama_perf_context_data> for llama_perf_context_data {
    fn from(data: perf::llama_perf_context_data) -> Self {
        let perf::llama_perf_context_data {
            t_start_ms,
            t_load_ms,
            t_p_eval_ms,
            t_eval_ms,
            n_p_eval,
            n_eval,
            n_reused,
            ..
        } = data;
        Self { t_start_ms, t_load_ms, t_p_eval_ms, t_eval_ms, n_p_eval, n_eval, n_reused }
    }
}
