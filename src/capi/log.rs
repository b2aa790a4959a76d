//! The host's log callback.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use hearth_base::log::{Level, Sink, set_sink};
use hearth_base::sys::process::{Global, write_stderr};

use crate::enums::{
    GGML_LOG_LEVEL_DEBUG, GGML_LOG_LEVEL_ERROR, GGML_LOG_LEVEL_INFO, GGML_LOG_LEVEL_WARN, ggml_log_level,
};
use crate::ggml::{ggml_log_callback, host_function};
use crate::{args, guard};

/// The callback, and the address of its user data.
static CURRENT: Global<(ggml_log_callback, usize)> = Global::new((None, 0));

/// Sends all log lines to `log_callback`, after which nothing is written to stderr. NULL restores
/// the default. The callback may be called on any thread, and what its own calls would log is dropped.
/// Calls that other threads have already begun may still use the previous callback and data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_log_set(log_callback: ggml_log_callback, user_data: *mut c_void) {
    guard("llama_log_set", (), || {
        let address = user_data.expose_provenance();
        let sink = log_callback.map(|callback| -> Sink {
            Arc::new(move |level, line| {
                let text = line.replace('\0', "\\0") + "\0";
                // SAFETY: the host keeps its callback and data alive until it has set others and earlier calls have ended.
                unsafe {
                    callback(c_level(level), text.as_ptr().cast(), std::ptr::with_exposed_provenance_mut(address))
                }
            })
        });
        let mut current = CURRENT.lock();
        *current = (log_callback, address);
        set_sink(sink);
        drop(current);
        // SAFETY: this is the signature in ggml.h. Upstream's programs expect one call to set both.
        unsafe {
            if let Some(set) = host_function::<unsafe extern "C" fn(ggml_log_callback, *mut c_void)>(c"ggml_log_set") {
                set(log_callback, user_data);
            }
        }
        Ok(())
    })
}

/// Gets the current log callback, which is never NULL, and its user data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_log_get(log_callback: *mut ggml_log_callback, user_data: *mut *mut c_void) {
    guard("llama_log_get", (), || {
        let (callback, address) = *CURRENT.lock();
        // SAFETY: the caller's contract.
        unsafe {
            *args::mutable(log_callback, "log_callback")? = callback.or(Some(log_to_stderr));
            *args::mutable(user_data, "user_data")? = std::ptr::with_exposed_provenance_mut(address);
        }
        Ok(())
    })
}

fn c_level(level: Level) -> ggml_log_level {
    match level {
        Level::Debug => GGML_LOG_LEVEL_DEBUG,
        Level::Info => GGML_LOG_LEVEL_INFO,
        Level::Warn => GGML_LOG_LEVEL_WARN,
        Level::Error => GGML_LOG_LEVEL_ERROR,
    }
}

/// The default as a callback, for hosts that wrap whatever `llama_log_get` gave them.
unsafe extern "C" fn log_to_stderr(level: ggml_log_level, text: *const c_char, _user_data: *mut c_void) {
    if level != GGML_LOG_LEVEL_DEBUG && !text.is_null() {
        // SAFETY: the text ends in NUL.
        write_stderr(unsafe { CStr::from_ptr(text) }.to_bytes());
    }
}
