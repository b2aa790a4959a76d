//! The results of backend samplers. None can be set, so these give what upstream's do without one. Its programs ask
//! after every token, and take the size of the logits from here.

use std::ptr::null_mut;

use hearth_base::sys::try_filled;

use super::{fixed, llama_context};
use crate::types::{LLAMA_TOKEN_NULL, llama_token};
use crate::{args, guard};

/// `LLAMA_TOKEN_NULL`: there is no backend sampler.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_token_ith(_ctx: *mut llama_context, _i: i32) -> llama_token {
    LLAMA_TOKEN_NULL
}

/// NULL: there is no backend sampler.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_probs_ith(_ctx: *mut llama_context, _i: i32) -> *mut f32 {
    null_mut()
}

/// 0: there is no backend sampler.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_probs_count_ith(_ctx: *mut llama_context, _i: i32) -> u32 {
    0
}

/// NULL: there is no backend sampler.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_logits_ith(_ctx: *mut llama_context, _i: i32) -> *mut f32 {
    null_mut()
}

/// 0: there is no backend sampler.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_candidates_count_ith(_ctx: *mut llama_context, _i: i32) -> u32 {
    0
}

/// The number of values that `llama_get_logits_ith` gives, which is the size of the vocabulary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_sampled_logits_count_ith(ctx: *mut llama_context, _i: i32) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_get_sampled_logits_count_ith", ctx, 0, |ctx| ctx.model.inner.vocab().len() as u32) }
}

/// The token of each of those values: 0, 1, 2 and so on. Do not write to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_sampled_candidates_ith(ctx: *mut llama_context, _i: i32) -> *mut llama_token {
    guard("llama_get_sampled_candidates_ith", null_mut(), || {
        // SAFETY: the caller's contract.
        let ctx = unsafe { args::reference(ctx, "ctx") }?;
        if let Some(tokens) = ctx.all_tokens.get() {
            return Ok(tokens.as_ptr().cast_mut());
        }
        let mut tokens = try_filled(ctx.model.inner.vocab().len(), 0)?;
        tokens.iter_mut().zip(0..).for_each(|(token, id)| *token = id);
        Ok(ctx.all_tokens.get_or_init(|| tokens).as_ptr().cast_mut())
    })
}
