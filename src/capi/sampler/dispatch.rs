//! The calls that work on any sampler, through its vtable.

use std::ffi::c_char;
use std::ptr::null_mut;

use hearth_base::error;

use super::types::{llama_sampler, llama_sampler_context_t, llama_sampler_i, llama_token_data_array};
use super::{builtin, chain};
use crate::types::{LLAMA_DEFAULT_SEED, llama_token};

/// Reads one callback of a sampler; `None` if the sampler, its table or the callback is NULL.
macro_rules! callback {
    ($sampler:expr, $name:ident) => {
        $sampler.as_ref().map(|sampler| sampler.iface).filter(|table| !table.is_null()).and_then(|table| (*table).$name)
    };
}
pub(super) use callback;

/// A new sampler with one of the library's tables, owning `state`.
pub(super) fn boxed<T>(table: &'static llama_sampler_i, state: T) -> *mut llama_sampler {
    llama_sampler_init(std::ptr::from_ref(table).cast_mut(), Box::into_raw(Box::new(state)).cast())
}

/// The state given to [`boxed`], if `smpl` has this `table`. It must not be held across a callback.
pub(super) unsafe fn state_of<'a, T>(smpl: *const llama_sampler, table: &llama_sampler_i) -> Option<&'a mut T> {
    // SAFETY: the sampler is NULL or live, and the caller names the type that goes with the table.
    unsafe { smpl.as_ref().filter(|sampler| std::ptr::eq(sampler.iface, table))?.ctx.cast::<T>().as_mut() }
}

/// Makes a sampler of your own. `iface` must outlive it.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init(iface: *mut llama_sampler_i, ctx: llama_sampler_context_t) -> *mut llama_sampler {
    Box::into_raw(Box::new(llama_sampler { iface, ctx }))
}

/// The sampler's name, which starts with `?` if its settings turn it off, or `(null)`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_name(smpl: *const llama_sampler) -> *const c_char {
    if smpl.is_null() {
        error!("llama_sampler_name: smpl is NULL");
    }
    // SAFETY: the caller's contract.
    unsafe { callback!(smpl, name).map_or(c"(null)".as_ptr(), |name| name(smpl)) }
}

/// Tells the sampler that `token` became part of the text. A NULL sampler does nothing.
/// Unlike upstream, a grammar that forbids the token logs an error and stays as it was, instead of throwing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_accept(smpl: *mut llama_sampler, token: llama_token) {
    // SAFETY: the caller's contract.
    unsafe {
        if let Some(accept) = callback!(smpl, accept) {
            accept(smpl, token);
        }
    }
}

/// Runs the sampler on the candidates, in place. A NULL sampler does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_apply(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array) {
    // SAFETY: the caller's contract.
    unsafe {
        match callback!(smpl, apply) {
            None if smpl.is_null() => {}
            None => error!("llama_sampler_apply: the sampler has no apply callback"),
            Some(_) if cur_p.is_null() => error!("llama_sampler_apply: cur_p is NULL"),
            Some(apply) => apply(smpl, cur_p),
        }
    }
}

/// Forgets the accepted tokens and restarts the random sequence. A NULL sampler does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_reset(smpl: *mut llama_sampler) {
    // SAFETY: the caller's contract.
    unsafe {
        if let Some(reset) = callback!(smpl, reset) {
            reset(smpl);
        }
    }
}

/// An independent sampler in the same state. NULL for NULL, or if it has state but no `clone` callback.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_clone(smpl: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the caller's contract.
    unsafe {
        match (callback!(smpl, clone), smpl.as_ref()) {
            (Some(clone), _) => clone(smpl),
            (None, None) => null_mut(),
            (None, Some(stateless)) if stateless.ctx.is_null() => llama_sampler_init(stateless.iface, null_mut()),
            (None, Some(_)) => {
                error!("llama_sampler_clone: the sampler has state but no clone callback");
                null_mut()
            }
        }
    }
}

/// Frees a sampler, and a chain's members with it. One that is in a chain belongs to the chain.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_sampler_free(smpl: *mut llama_sampler) {
    if smpl.is_null() {
        return;
    }
    // SAFETY: the sampler came from `llama_sampler_init`, and the caller gives it up.
    unsafe {
        if chain::is_held(smpl) {
            return error!("llama_sampler_free: the sampler belongs to a chain, which will free it");
        }
        if let Some(free) = callback!(smpl, free) {
            free(smpl);
        }
        drop(Box::from_raw(smpl));
    }
}

/// The seed in use by a dist or mirostat sampler, or by the last such member of a chain;
/// otherwise `LLAMA_DEFAULT_SEED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_get_seed(smpl: *const llama_sampler) -> u32 {
    if smpl.is_null() {
        error!("llama_sampler_get_seed: smpl is NULL");
    }
    // SAFETY: the caller's contract.
    unsafe { seed_of(smpl) }.unwrap_or(LLAMA_DEFAULT_SEED)
}

unsafe fn seed_of(smpl: *const llama_sampler) -> Option<u32> {
    // SAFETY: the sampler is NULL or live, and so are a chain's members.
    unsafe {
        match builtin::find(smpl) {
            Some(builtin) => builtin.seed(),
            None => chain::members(smpl).filter_map(|member| seed_of(member)).last(),
        }
    }
}
