//! Context functions that 1.0 no longer has.

use crate::{entry_points, llama_context};

unsafe extern "C" {
    fn llama_state_get_data(ctx: *mut llama_context, dst: *mut u8, size: usize) -> usize;
}

/// The caller promises room for `llama_get_state_size` bytes.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_copy_state_data(ctx: *mut llama_context, dst: *mut u8) -> usize {
    // SAFETY: the caller's contract; only as many bytes as the state has are touched.
    unsafe { llama_state_get_data(ctx, dst, usize::MAX) }
}

/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_state_data(ctx: *mut llama_context, src: *const u8) -> usize {
    // SAFETY: the caller promises a whole state.
    unsafe { (entry_points().set_unsized_state)(ctx, src) }
}

/// Upstream runs every expert while warming up, to page them in. Hearth does that when it loads the model.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_warmup(_ctx: *mut llama_context, _warmup: bool) {}

/// The first versions take the hidden states for multi-token prediction before the final norm.
#[unsafe(export_name = "_Z29llama_set_embeddings_pre_normP13llama_contextbb")]
pub unsafe extern "C" fn llama_set_embeddings_pre_norm(ctx: *mut llama_context, value: bool, masked: bool) {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().set_pre_norm)(ctx, value, masked) }
}

#[unsafe(export_name = "_Z29llama_get_embeddings_pre_normP13llama_context")]
pub unsafe extern "C" fn llama_get_embeddings_pre_norm(ctx: *mut llama_context) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().pre_norm)(ctx) }
}

#[unsafe(export_name = "_Z33llama_get_embeddings_pre_norm_ithP13llama_contexti")]
pub unsafe extern "C" fn llama_get_embeddings_pre_norm_ith(ctx: *mut llama_context, i: i32) -> *mut f32 {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().pre_norm_of)(ctx, i) }
}
