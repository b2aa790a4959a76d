//! The old names of the vocabulary's functions.

use std::ffi::c_char;

use hearth_capi::enums::llama_token_attr;
use hearth_capi::types::llama_token;
use hearth_capi::vocab::*;

macro_rules! aliases {
    ($($old:ident = $new:ident($($token:ident)?) -> $result:ty;)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $old(vocab: *const llama_vocab $(, $token: llama_token)?) -> $result {
            // SAFETY: the caller's contract.
            unsafe { $new(vocab $(, $token)?) }
        }
    )+};
}

aliases! {
    llama_n_vocab = llama_vocab_n_tokens() -> i32;
    llama_token_get_text = llama_vocab_get_text(token) -> *const c_char;
    llama_token_get_score = llama_vocab_get_score(token) -> f32;
    llama_token_get_attr = llama_vocab_get_attr(token) -> llama_token_attr;
    llama_token_is_eog = llama_vocab_is_eog(token) -> bool;
    llama_token_is_control = llama_vocab_is_control(token) -> bool;
    llama_add_bos_token = llama_vocab_get_add_bos() -> bool;
    llama_add_eos_token = llama_vocab_get_add_eos() -> bool;
    llama_vocab_cls = llama_vocab_bos() -> llama_token;
    llama_token_cls = llama_vocab_bos() -> llama_token;
    llama_token_bos = llama_vocab_bos() -> llama_token;
    llama_token_eos = llama_vocab_eos() -> llama_token;
    llama_token_eot = llama_vocab_eot() -> llama_token;
    llama_token_sep = llama_vocab_sep() -> llama_token;
    llama_token_nl = llama_vocab_nl() -> llama_token;
    llama_token_pad = llama_vocab_pad() -> llama_token;
    llama_token_fim_pre = llama_vocab_fim_pre() -> llama_token;
    llama_token_fim_suf = llama_vocab_fim_suf() -> llama_token;
    llama_token_fim_mid = llama_vocab_fim_mid() -> llama_token;
    llama_token_fim_pad = llama_vocab_fim_pad() -> llama_token;
    llama_token_fim_rep = llama_vocab_fim_rep() -> llama_token;
    llama_token_fim_sep = llama_vocab_fim_sep() -> llama_token;
}
