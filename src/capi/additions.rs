//! `hearth.h`: what `llama.h` has no place for.

use std::ffi::c_char;

use hearth_base::{ensure, settings};

use crate::context::{llama_context, with_context};
use crate::{args, guard};

/// What a context has computed since it was created, or since `llama_perf_context_reset`.
#[repr(C)]
#[derive(Default)]
pub struct hearth_work {
    pub tokens: u64,
    /// FFN neurons whose first product was computed, over all tokens and layers.
    pub neurons_computed: u64,
    /// FFN neurons that a dense pass would have computed.
    pub neurons_total: u64,
    /// Bytes of weights read.
    pub weight_bytes: u64,
}

/// Hearth's own version, such as "0.1.0". Upstream lacks this symbol, so `dlsym` can tell the two apart.
#[unsafe(no_mangle)]
pub extern "C" fn hearth_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Overrides the `HEARTH_*` variable `name` for the whole process; a NULL `value` goes back to the environment. Set it
/// before loading the model or creating the context that it is for. Returns false for an unknown name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hearth_setting_set(name: *const c_char, value: *const c_char) -> bool {
    // SAFETY: the caller's contract.
    guard("hearth_setting_set", false, || unsafe {
        let value = (!value.is_null()).then(|| args::text(value, "value")).transpose()?;
        settings::set(args::text(name, "name")?, value).map(|()| true)
    })
}

/// Writes a setting's value as `snprintf` would, and returns its whole length: 0 if it is not set, -1 for an unknown
/// name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hearth_setting_get(name: *const c_char, buf: *mut c_char, buf_size: usize) -> i32 {
    // SAFETY: the caller's contract.
    guard("hearth_setting_get", -1, || unsafe {
        let name = args::text(name, "name")?;
        ensure!(settings::NAMES.contains(&name), "unknown setting {name}");
        args::write_text(settings::get(name).unwrap_or_default().as_bytes(), buf, buf_size)
    })
}

/// The context's counters; all 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hearth_context_work(ctx: *const llama_context) -> hearth_work {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("hearth_context_work", ctx, hearth_work::default(), |context| {
            let timings = context.timings();
            let mut work = timings.prompt;
            work += timings.generation;
            Ok(hearth_work {
                tokens: work.tokens,
                neurons_computed: work.neurons_computed,
                neurons_total: work.neurons,
                weight_bytes: work.bytes,
            })
        })
    }
}
