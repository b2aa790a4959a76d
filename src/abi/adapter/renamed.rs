//! Functions that every 0.x version also has under an older name.

use std::ffi::c_char;

use crate::params::{llama_context_params, llama_model_params};
use crate::{llama_context, llama_model, llama_vocab};

/// Exports each symbol as a call of the function after it.
macro_rules! aliases {
    ($($symbol:literal = $target:ident($($argument:ident: $type:ty),+) $(-> $result:ty)?;)+) => {$(
        const _: () = {
            unsafe extern "C" {
                fn $target($($argument: $type),+) $(-> $result)?;
            }

            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn alias($($argument: $type),+) $(-> $result)? {
                // SAFETY: the caller's contract.
                unsafe { $target($($argument),+) }
            }
        };
    )+};
}
#[cfg(thin)]
pub(crate) use aliases;

aliases! {
    "llama_load_model_from_file" =
        llama_model_load_from_file(path: *const c_char, params: llama_model_params) -> *mut llama_model;
    "llama_new_context_with_model" =
        llama_init_from_model(model: *mut llama_model, params: llama_context_params) -> *mut llama_context;
    "llama_free_model" = llama_model_free(model: *mut llama_model);
    "llama_n_ctx_train" = llama_model_n_ctx_train(model: *const llama_model) -> i32;
    "llama_n_embd" = llama_model_n_embd(model: *const llama_model) -> i32;
    "llama_n_head" = llama_model_n_head(model: *const llama_model) -> i32;
    "llama_n_layer" = llama_model_n_layer(model: *const llama_model) -> i32;
    "llama_get_state_size" = llama_state_get_size(ctx: *mut llama_context) -> usize;
    "llama_save_session_file" =
        llama_state_save_file(ctx: *mut llama_context, path: *const c_char, tokens: *const i32, count: usize) -> bool;
    "llama_load_session_file" = llama_state_load_file(
        ctx: *mut llama_context, path: *const c_char, tokens: *mut i32, capacity: usize, count: *mut usize
    ) -> bool;
    "llama_n_vocab" = llama_vocab_n_tokens(vocab: *const llama_vocab) -> i32;
    "llama_token_get_text" = llama_vocab_get_text(vocab: *const llama_vocab, token: i32) -> *const c_char;
    "llama_token_get_score" = llama_vocab_get_score(vocab: *const llama_vocab, token: i32) -> f32;
    "llama_token_get_attr" = llama_vocab_get_attr(vocab: *const llama_vocab, token: i32) -> i32;
    "llama_token_is_eog" = llama_vocab_is_eog(vocab: *const llama_vocab, token: i32) -> bool;
    "llama_token_is_control" = llama_vocab_is_control(vocab: *const llama_vocab, token: i32) -> bool;
    "llama_add_bos_token" = llama_vocab_get_add_bos(vocab: *const llama_vocab) -> bool;
    "llama_add_eos_token" = llama_vocab_get_add_eos(vocab: *const llama_vocab) -> bool;
    "llama_vocab_cls" = llama_vocab_bos(vocab: *const llama_vocab) -> i32;
    "llama_token_cls" = llama_vocab_bos(vocab: *const llama_vocab) -> i32;
    "llama_token_bos" = llama_vocab_bos(vocab: *const llama_vocab) -> i32;
    "llama_token_eos" = llama_vocab_eos(vocab: *const llama_vocab) -> i32;
    "llama_token_eot" = llama_vocab_eot(vocab: *const llama_vocab) -> i32;
    "llama_token_sep" = llama_vocab_sep(vocab: *const llama_vocab) -> i32;
    "llama_token_nl" = llama_vocab_nl(vocab: *const llama_vocab) -> i32;
    "llama_token_pad" = llama_vocab_pad(vocab: *const llama_vocab) -> i32;
    "llama_token_fim_pre" = llama_vocab_fim_pre(vocab: *const llama_vocab) -> i32;
    "llama_token_fim_suf" = llama_vocab_fim_suf(vocab: *const llama_vocab) -> i32;
    "llama_token_fim_mid" = llama_vocab_fim_mid(vocab: *const llama_vocab) -> i32;
    "llama_token_fim_pad" = llama_vocab_fim_pad(vocab: *const llama_vocab) -> i32;
    "llama_token_fim_rep" = llama_vocab_fim_rep(vocab: *const llama_vocab) -> i32;
    "llama_token_fim_sep" = llama_vocab_fim_sep(vocab: *const llama_vocab) -> i32;
}
