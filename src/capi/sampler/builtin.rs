//! The vtable that all of the library's own samplers share.

use std::ffi::c_char;
use std::ptr::null_mut;

use hearth_base::{Result, ensure, err};
use hearth_text::sampler::Sampler;

use super::dispatch::{boxed, state_of};
use super::types::{NO_CALLBACKS, llama_sampler, llama_sampler_i, llama_token_data_array};
use crate::types::llama_token;
use crate::{args, guard};

type Builtin = Box<dyn Sampler>;

static TABLE: llama_sampler_i = llama_sampler_i {
    name: Some(name),
    accept: Some(accept),
    apply: Some(apply),
    reset: Some(reset),
    clone: Some(clone),
    free: Some(free),
    copy_state: Some(copy_state),
    ..NO_CALLBACKS
};

/// The body of a constructor called `function`: the sampler that `make` gives, or NULL.
pub fn construct(function: &str, make: impl FnOnce() -> Result<Box<dyn Sampler>>) -> *mut llama_sampler {
    guard(function, null_mut(), || Ok(boxed(&TABLE, make()?)))
}

/// The state of `smpl`, if it is one of the library's own.
pub(super) unsafe fn find<'a>(smpl: *const llama_sampler) -> Option<&'a mut Builtin> {
    // SAFETY: this table always goes with this type.
    unsafe { state_of(smpl, &TABLE) }
}

unsafe fn sampler<'a>(smpl: *const llama_sampler) -> Result<&'a mut Builtin> {
    // SAFETY: the caller's contract.
    unsafe { find(smpl) }.ok_or_else(|| err!("smpl is not a built-in sampler"))
}

unsafe extern "C-unwind" fn name(smpl: *const llama_sampler) -> *const c_char {
    // SAFETY: the caller's contract.
    guard("llama_sampler_name", c"(null)", || Ok(unsafe { sampler(smpl) }?.name())).as_ptr()
}

unsafe extern "C-unwind" fn accept(smpl: *mut llama_sampler, token: llama_token) {
    // SAFETY: the caller's contract.
    guard("llama_sampler_accept", (), || unsafe { sampler(smpl) }?.accept(token));
}

unsafe extern "C-unwind" fn apply(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array) {
    // SAFETY: the caller's contract.
    guard("llama_sampler_apply", (), || unsafe {
        let array = args::mutable(cur_p, "cur_p")?;
        let mut candidates = array.view()?;
        let outcome = sampler(smpl)?.apply(&mut candidates);
        array.update(&candidates);
        outcome
    });
}

unsafe extern "C-unwind" fn reset(smpl: *mut llama_sampler) {
    // SAFETY: the caller's contract.
    guard("llama_sampler_reset", (), || unsafe { sampler(smpl) }.map(|sampler| sampler.reset()));
}

unsafe extern "C-unwind" fn clone(smpl: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the caller's contract.
    construct("llama_sampler_clone", || Ok(unsafe { sampler(smpl) }?.fork()))
}

unsafe extern "C-unwind" fn free(smpl: *mut llama_sampler) {
    // SAFETY: the state came from `boxed`, and its pointer is cleared so that it is freed once.
    unsafe {
        if find(smpl).is_some() {
            drop(Box::from_raw(std::mem::take(&mut (*smpl).ctx).cast::<Builtin>()));
        }
    }
}

unsafe extern "C-unwind" fn copy_state(src: *const llama_sampler, dst: *mut llama_sampler) {
    // SAFETY: the caller's contract; the source is let go before the target is touched.
    guard("llama_sampler_copy", (), || unsafe {
        let copy = sampler(src)?.fork();
        let target = sampler(dst)?;
        ensure!(copy.name() == target.name(), "cannot copy a {:?} sampler into a {:?} one", copy.name(), target.name());
        *target = copy;
        Ok(())
    });
}
