//! Scalars, constants and plain structs that every served ABI lays out alike.

use std::ffi::{c_char, c_void};

use crate::enums::{ggml_type, llama_model_kv_override_type};
use crate::ggml::ggml_backend_buffer_type_t;

/// An index into the vocabulary.
pub type llama_token = i32;
/// A token's position in its sequence.
pub type llama_pos = i32;
/// One of a context's sequences, from 0 to `llama_n_seq_max() - 1`.
pub type llama_seq_id = i32;

/// No token.
pub const LLAMA_TOKEN_NULL: llama_token = -1;
/// As a seed: choose one at random.
pub const LLAMA_DEFAULT_SEED: u32 = 0xFFFF_FFFF;

/// Told how far a load has come, from 0 to 1. Returning false cancels the load.
pub type llama_progress_callback = Option<unsafe extern "C" fn(progress: f32, user_data: *mut c_void) -> bool>;

/// The value of a metadata override.
#[repr(C)]
#[derive(Clone, Copy)]
pub union llama_model_kv_value {
    pub val_i64: i64,
    pub val_f64: f64,
    pub val_bool: bool,
    pub val_str: [c_char; 128],
}

/// Replaces one metadata value of a model file. A list of them ends at an empty key.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_model_kv_override {
    pub tag: llama_model_kv_override_type,
    pub key: [c_char; 128],
    pub value: llama_model_kv_value,
}

/// Asks for a ggml buffer type for the tensors that match. A list of them ends at a NULL pattern.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_model_tensor_buft_override {
    pub pattern: *const c_char,
    pub buft: ggml_backend_buffer_type_t,
}

/// Asks the quantizer for a type for the tensors that match. A list ends at a NULL pattern.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_model_tensor_override {
    pub pattern: *const c_char,
    pub r#type: ggml_type,
}

/// The importance of each column of one tensor. A list of them ends at a NULL name.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_model_imatrix_data {
    pub name: *const c_char,
    pub data: *const f32,
    pub size: usize,
}
