//! From a context's logits to a token.

use std::cell::Cell;

use hearth_base::ensure;
use hearth_text::sampler::{Candidate, Candidates};

use super::dispatch::{callback, llama_sampler_accept, llama_sampler_apply};
use super::types::{llama_sampler, llama_token_data_array};
use crate::context::{llama_context, with_logits};
use crate::guard;
use crate::types::{LLAMA_TOKEN_NULL, llama_token};

thread_local! {
    /// Kept between calls, so that sampling does not allocate per token.
    static BUFFER: Cell<Vec<Candidate>> = const { Cell::new(Vec::new()) };
}

/// Applies the sampler to output `idx` of the last batch, then accepts and returns the selected token.
/// Unlike upstream, it returns `LLAMA_TOKEN_NULL` if no token was selected or all were ruled out.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_sample(
    smpl: *mut llama_sampler,
    ctx: *mut llama_context,
    idx: i32,
) -> llama_token {
    const FUNCTION: &str = "llama_sampler_sample";
    let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
    // SAFETY: the caller's contract; the array points into `buffer`, which outlives its last use.
    unsafe {
        let filled = guard(FUNCTION, false, || {
            ensure!(callback!(smpl, apply).is_some(), "smpl is NULL or has no apply callback");
            with_logits(ctx, idx, |logits| Candidates::from_logits(logits, &mut buffer).map(|_| true))?
        });
        if !filled {
            return LLAMA_TOKEN_NULL;
        }
        let mut array = llama_token_data_array {
            data: buffer.as_mut_ptr().cast(),
            size: buffer.len(),
            selected: -1,
            sorted: false,
        };
        llama_sampler_apply(smpl, &mut array);
        let token = guard(FUNCTION, None, || array.view()?.choice().map(Some));
        // This fails only while the thread is exiting, and the buffer is then simply dropped.
        let _ = BUFFER.try_with(|kept| kept.set(buffer));
        token.inspect(|&token| llama_sampler_accept(smpl, token)).unwrap_or(LLAMA_TOKEN_NULL)
    }
}
