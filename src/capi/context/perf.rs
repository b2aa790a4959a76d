//! What a context has spent: time and memory.

use hearth_base::info;

use super::{llama_context, with_context};
use crate::backend::llama_time_us;
use crate::cxx::BreakdownMap;
use crate::{export_returning_object, guard};

/// Times and token counts since the last reset. A batch of one token counts as generation, a larger one as prompt.
#[repr(C)]
#[derive(Default)]
pub struct llama_perf_context_data {
    /// On the clock of `llama_time_us`.
    pub t_start_ms: f64,
    pub t_load_ms: f64,
    pub t_p_eval_ms: f64,
    pub t_eval_ms: f64,
    /// Prompt tokens. Both counts are at least 1, because callers divide by them.
    pub n_p_eval: i32,
    /// Generated tokens.
    pub n_eval: i32,
    /// This and the next two count ggml graphs, so they are 0.
    pub n_reused: i32,
    pub n_reallocs_same: i32,
    pub n_reallocs_diff: i32,
}

/// The body of `llama_perf_context`. All zeroes for NULL, which upstream allows.
pub unsafe fn data(ctx: *const llama_context) -> llama_perf_context_data {
    guard("llama_perf_context", Default::default(), || {
        // SAFETY: the caller's contract.
        let Some(ctx) = (unsafe { ctx.as_ref() }) else { return Ok(Default::default()) };
        let timings = ctx.lock(|session| session.context.timings())?;
        let milliseconds = |time: std::time::Duration| time.as_secs_f64() * 1e3;
        let tokens = |count: u64| count.clamp(1, i32::MAX as u64) as i32;
        Ok(llama_perf_context_data {
            t_start_ms: llama_time_us() as f64 / 1e3 - milliseconds(timings.start.elapsed()),
            t_load_ms: milliseconds(timings.load),
            t_p_eval_ms: if ctx.timed { milliseconds(timings.prompt_time) } else { 0.0 },
            t_eval_ms: if ctx.timed { milliseconds(timings.generation_time) } else { 0.0 },
            n_p_eval: tokens(timings.prompt.tokens),
            n_eval: tokens(timings.generation.tokens),
            ..Default::default()
        })
    })
}

/// Logs `llama_perf_context`, in the lines that scripts written for upstream look for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_context_print(ctx: *const llama_context) {
    // SAFETY: the caller's contract.
    let perf = unsafe { data(ctx) };
    let line = |phase: &str, time: f64, rest: String| {
        info!("llama_perf_context_print: {phase:>11} time = {time:10.2} ms{rest}")
    };
    let rate = |time: f64, count: i32, unit: &str| {
        let each = time / f64::from(count);
        format!(" / {count:5} {unit:6} ({each:8.2} ms per token, {:8.2} tokens per second)", 1e3 / each)
    };
    line("load", perf.t_load_ms, String::new());
    line("prompt eval", perf.t_p_eval_ms, rate(perf.t_p_eval_ms, perf.n_p_eval, "tokens"));
    line("eval", perf.t_eval_ms, rate(perf.t_eval_ms, perf.n_eval, "runs"));
    let total = format!(" / {:5} tokens", perf.n_p_eval.saturating_add(perf.n_eval));
    line("total", llama_time_us() as f64 / 1e3 - perf.t_start_ms, total);
}

/// Restarts the times, the token counts and `hearth_context_work`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_perf_context_reset(ctx: *mut llama_context) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_perf_context_reset", ctx, (), |context| {
            context.reset_timings();
            Ok(())
        })
    }
}

/// The bytes of the weights, the caches and the scratch space.
/// Unlike upstream, it counts them all as host memory. With a GPU, a trial context's caches are overstated so that
/// `--fit` chooses a length that the card holds.
unsafe extern "C" fn llama_get_memory_breakdown(
    map: *mut BreakdownMap,
    ctx: *const llama_context,
) -> *mut BreakdownMap {
    // SAFETY: the caller's contract; `map` is the storage that C++ provides for the result.
    unsafe {
        let footprint =
            with_context("llama_get_memory_breakdown", ctx, None, |context| super::fit::footprint(context).map(Some));
        BreakdownMap::build_for_context(map, footprint);
    }
    map
}

export_returning_object! {
    "_Z26llama_get_memory_breakdownPK13llama_context" => fn llama_get_memory_breakdown(ctx: *const llama_context) -> BreakdownMap
}
