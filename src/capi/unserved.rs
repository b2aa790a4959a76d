//! Exports of every ABI that depend on a ggml graph: training and backend samplers.

use std::ffi::c_void;

use crate::context::llama_context;
use crate::enums::ggml_opt_optimizer_type;
use crate::ggml::*;
use crate::model::llama_model;
use crate::sampler::llama_sampler;
use crate::types::llama_seq_id;
use crate::{declined, unsupported};

const TRAINING: &str = "training";

/// Would fill a tensor for `llama_model_init_from_user`.
pub type llama_model_set_tensor_data_t = Option<unsafe extern "C" fn(tensor: *mut ggml_tensor, userdata: *mut c_void)>;

/// Would choose the tensors to train.
pub type llama_opt_param_filter =
    Option<unsafe extern "C" fn(tensor: *const ggml_tensor, userdata: *mut c_void) -> bool>;

/// The argument of `llama_opt_init`.
#[repr(C)]
pub struct llama_opt_params {
    pub n_ctx_train: u32,
    pub param_filter: llama_opt_param_filter,
    pub param_filter_ud: *mut c_void,
    pub get_opt_pars: ggml_opt_get_optimizer_params,
    pub get_opt_pars_ud: *mut c_void,
    pub optimizer_type: ggml_opt_optimizer_type,
}

/// A `llama_opt_param_filter` that chooses every tensor.
#[unsafe(no_mangle)]
pub extern "C" fn llama_opt_param_filter_all(_tensor: *const ggml_tensor, _userdata: *mut c_void) -> bool {
    true
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn llama_opt_init(_ctx: *mut llama_context, _model: *mut llama_model, _params: llama_opt_params) {
    unsupported("llama_opt_init", TRAINING, ())
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn llama_opt_epoch(
    _ctx: *mut llama_context,
    _dataset: ggml_opt_dataset_t,
    _result_train: ggml_opt_result_t,
    _result_eval: ggml_opt_result_t,
    _idata_split: i64,
    _callback_train: ggml_opt_epoch_callback,
    _callback_eval: ggml_opt_epoch_callback,
) {
    unsupported("llama_opt_epoch", TRAINING, ())
}

/// Not supported: false, unless `smpl` is NULL. Sample with `llama_sampler_sample` instead.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_sampler(_ctx: *mut llama_context, _seq_id: llama_seq_id, smpl: *mut llama_sampler) -> bool {
    if smpl.is_null() {
        return true;
    }
    declined("llama_set_sampler", "backend samplers", false)
}
