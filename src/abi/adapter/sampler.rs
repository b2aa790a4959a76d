//! The sampler calls that 1.0 changed or dropped.

use std::ffi::c_char;

use crate::{VERSION, entry_points, llama_sampler, llama_vocab};

/// Repetition penalties. b9222's header calls a window of -1 the context size, but its library
/// turns the sampler off, and so does this one; the frontends pass the size themselves.
#[cfg(not(new_sampler_arguments))]
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_penalties(
    window: i32,
    repeat: f32,
    frequency: f32,
    presence: f32,
) -> *mut llama_sampler {
    (entry_points().penalties)(window, repeat, frequency, presence)
}

/// The DRY sampler. A window of -1 means `n_ctx_train`.
/// Unlike upstream, it takes at most 4,096 breakers.
#[cfg(not(new_sampler_arguments))]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_init_dry(
    vocab: *const llama_vocab,
    n_ctx_train: i32,
    multiplier: f32,
    base: f32,
    allowed_length: i32,
    last_n: i32,
    breakers: *const *const c_char,
    breaker_count: usize,
) -> *mut llama_sampler {
    let window = if last_n == -1 { n_ctx_train } else { last_n.min(n_ctx_train) };
    let (dry, window) = (entry_points().dry, window.max(0) as usize);
    // SAFETY: the caller's contract.
    unsafe { dry(vocab.cast_mut(), multiplier, base, allowed_length, window, breakers, breaker_count) }
}

/// A grammar that starts at the first of the words or tokens to appear.
/// Unlike upstream, a grammar and its triggers have limits on their size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_init_grammar_lazy(
    vocab: *const llama_vocab,
    text: *const c_char,
    root: *const c_char,
    words: *const *const c_char,
    word_count: usize,
    tokens: *const i32,
    token_count: usize,
) -> *mut llama_sampler {
    // SAFETY: the caller's contract.
    unsafe {
        (entry_points().grammar_after_words)(vocab.cast_mut(), text, root, words, word_count, tokens, token_count)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_dist(seed: u32) -> *mut llama_sampler {
    (entry_points().dist)(VERSION, seed)
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_n_sigma(n: f32) -> *mut llama_sampler {
    (entry_points().top_n_sigma)(VERSION, n)
}
