//! Process-wide set-up, limits and capabilities.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use hearth::Isa;
use hearth_base::sys::cpus::{NumaPolicy, set_numa_policy};
use hearth_base::sys::process::once;
use hearth_base::{Error, VERSION, bail, info};

use crate::enums::*;
use crate::{ggml, guard};

/// Call once at start-up. Hearth itself needs no set-up; this starts a ggml that the program links.
#[unsafe(no_mangle)]
pub extern "C" fn llama_backend_init() {
    guard("llama_backend_init", (), || {
        ggml::start_host_ggml();
        Ok(())
    })
}

/// Has nothing to release: every resource belongs to a model, a context or a sampler.
#[unsafe(no_mangle)]
pub extern "C" fn llama_backend_free() {}

/// Binds threads to NUMA nodes, on Linux. Call it before loading a model. Nothing implements the strategy `MIRROR`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_numa_init(numa: ggml_numa_strategy) {
    guard("llama_numa_init", (), || {
        let policy = match numa {
            GGML_NUMA_STRATEGY_DISABLED => return Ok(()),
            GGML_NUMA_STRATEGY_DISTRIBUTE => NumaPolicy::Distribute,
            GGML_NUMA_STRATEGY_ISOLATE => NumaPolicy::Isolate,
            GGML_NUMA_STRATEGY_NUMACTL => NumaPolicy::Inherit,
            _ => bail!("NUMA strategy {numa} is not supported, so threads are not bound to nodes"),
        };
        set_numa_policy(policy).map(|sets| info!("NUMA policy {policy:?}; sets of CPUs: {sets}"))
    })
}

/// Microseconds on a monotonic clock with an arbitrary origin.
#[unsafe(no_mangle)]
pub extern "C" fn llama_time_us() -> i64 {
    // The same clock as ggml's, because upstream's programs subtract one's readings from the other's.
    #[cfg(unix)]
    let elapsed = {
        // SAFETY: all zeroes is a valid time, and the call only writes to it.
        let now = unsafe {
            let mut now: libc::timespec = std::mem::zeroed();
            libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now);
            now
        };
        std::time::Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    };
    #[cfg(not(unix))]
    let elapsed = {
        static ORIGIN: OnceLock<std::time::Instant> = OnceLock::new();
        once(&ORIGIN, std::time::Instant::now).elapsed()
    };
    elapsed.as_micros() as i64
}

/// The length of `llama_model_params.tensor_split`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_max_devices() -> usize {
    16
}

/// The largest `llama_context_params.n_seq_max`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_max_parallel_sequences() -> usize {
    hearth::MAX_SEQUENCES
}

/// The most entries in `llama_model_params.tensor_buft_overrides`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_max_tensor_buft_overrides() -> usize {
    4096
}

/// Whether model files can be mapped.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_mmap() -> bool {
    true
}

/// Whether weights can be pinned in RAM.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_mlock() -> bool {
    true
}

/// Whether there is a GPU that Hearth can use.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_gpu_offload() -> bool {
    guard("llama_supports_gpu_offload", false, || Ok(hearth::has_gpu()))
}

/// False: Hearth has no remote devices.
/// Unlike upstream, it is false in every build.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_rpc() -> bool {
    false
}

/// One line that names Hearth, its version and the kernels chosen for this machine.
#[unsafe(no_mangle)]
pub extern "C" fn llama_print_system_info() -> *const c_char {
    static LINE: OnceLock<CString> = OnceLock::new();
    guard("llama_print_system_info", c"Hearth".as_ptr(), || {
        let line =
            CString::new(format!("Hearth {VERSION} | CPU kernels: {} | ", Isa::chosen().name())).map_err(Error::new)?;
        Ok(once(&LINE, || line).as_ptr())
    })
}
