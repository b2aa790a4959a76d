//! Copies one sampler's state into another.

use hearth_base::error;

use super::dispatch::{callback, llama_sampler_clone};
use super::types::llama_sampler;

/// The body of `llama_sampler_copy`.
///
/// # Safety
/// Only for an ABI whose vtable has `copy_state`; it is shorter before b10361.
pub unsafe fn copy_sampler(src: *const llama_sampler, dst: *mut llama_sampler) {
    if src.is_null() || dst.is_null() || src == dst {
        return;
    }
    // SAFETY: both samplers are live, and a clone is a box from `llama_sampler_init` that is ours.
    unsafe {
        if (*src).iface != (*dst).iface {
            return error!("llama_sampler_copy: the samplers are of different types");
        }
        if let Some(copy_state) = callback!(dst, copy_state) {
            return copy_state(src, dst);
        }
        // The target keeps its address, which chains hold, and takes the state of a clone.
        let clone = llama_sampler_clone(src);
        if clone.is_null() {
            return;
        }
        if let Some(free) = callback!(dst, free) {
            free(dst);
        }
        *dst = *Box::from_raw(clone);
    }
}
