//! The results of the last batch. The pointers stay valid until the next one.

use std::ptr::null_mut;

use hearth_base::Result;

use super::{llama_context, with_context};
use crate::args;
use crate::types::llama_seq_id;

/// Runs `read` on the logits of output `index`, while no other thread can replace them.
pub unsafe fn with_logits<R>(ctx: *const llama_context, index: i32, read: impl FnOnce(&[f32]) -> R) -> Result<R> {
    // SAFETY: the caller's contract.
    unsafe { args::reference(ctx, "ctx") }?.lock(|session| Ok(read(session.context.logits(index as isize)?)))?
}

/// The logits of every token that asked for output, in batch order; NULL if there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_logits(ctx: *mut llama_context) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_get_logits", ctx, null_mut(), |context| Ok(context.all_logits()?.as_mut_ptr())) }
}

/// The logits of the batch's token `i`, or NULL. A negative `i` counts back through the tokens that asked for output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_logits_ith(ctx: *mut llama_context, i: i32) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_get_logits_ith", ctx, null_mut(), |context| Ok(context.logits(i as isize)?.as_mut_ptr()))
    }
}

/// The embeddings of every token, in batch order; NULL if the context does not output them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_embeddings(ctx: *mut llama_context) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_get_embeddings", ctx, null_mut(), |context| {
            Ok(context.all_embeddings().map_or(null_mut(), <[f32]>::as_mut_ptr))
        })
    }
}

/// The embedding of a token, indexed as in `llama_get_logits_ith`, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_embeddings_ith(ctx: *mut llama_context, i: i32) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_get_embeddings_ith", ctx, null_mut(), |context| {
            Ok(context.embedding(i as isize)?.as_mut_ptr())
        })
    }
}

/// A sequence's pooled embedding, or its scores under rank pooling. NULL if the context does not pool or the last
/// batch did not have the sequence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_embeddings_seq(ctx: *mut llama_context, seq_id: llama_seq_id) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_get_embeddings_seq", ctx, null_mut(), |context| {
            Ok(context.pooled_embedding(args::sequence(seq_id)?).map_or(null_mut(), <[f32]>::as_mut_ptr))
        })
    }
}
