//! What this version adds to the vocabulary's functions.

use std::ptr::null;

use hearth_capi::types::llama_token;
use hearth_capi::vocab::{llama_vocab, with_vocab};

/// The tokens that the model's authors say should never be sampled, or NULL if there are none.
/// Their number goes to `n_suppress_tokens`, unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_vocab_get_suppress_tokens(
    vocab: *const llama_vocab,
    n_suppress_tokens: *mut i32,
) -> *const llama_token {
    // SAFETY: the caller's contract.
    unsafe {
        let (tokens, len) = with_vocab("llama_vocab_get_suppress_tokens", vocab, (null(), 0), |vocab| {
            Ok((vocab.suppress_tokens().as_ptr(), vocab.suppress_tokens().len() as i32))
        });
        if let Some(count) = n_suppress_tokens.as_mut() {
            *count = len;
        }
        if len == 0 { null() } else { tokens }
    }
}
