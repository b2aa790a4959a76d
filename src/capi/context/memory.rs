//! Editing what a context remembers.
//!
//! A model that keeps nothing has a NULL memory, which callers pass on; here NULL is an empty memory, not an error.

use std::ops::Range;
use std::ptr::null_mut;

use hearth::Context;
use hearth_base::Result;

use super::{fixed, llama_context, with_context};
use crate::args;
use crate::types::{llama_pos, llama_seq_id};

pub struct llama_memory_i;

/// A context's KV cache and recurrent states. It lives as long as the context.
pub type llama_memory_t = *mut llama_memory_i;

/// Runs the export `function`, which gives `empty` for a NULL memory.
unsafe fn with_memory<T: Copy>(
    function: &str,
    mem: llama_memory_t,
    empty: T,
    body: impl FnOnce(&mut Context) -> Result<T>,
) -> T {
    // SAFETY: a memory handle is its context's address.
    if mem.is_null() { empty } else { unsafe { with_context(function, mem.cast(), empty, body) } }
}

fn positions(p0: llama_pos, p1: llama_pos) -> Range<llama_pos> {
    p0.max(0)..if p1 < 0 { llama_pos::MAX } else { p1 }
}

/// The context's memory, or NULL for a model that keeps nothing between batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_memory(ctx: *const llama_context) -> llama_memory_t {
    // SAFETY: the caller's contract.
    let has_memory = !ctx.is_null() && unsafe { fixed("llama_get_memory", ctx, false, |ctx| ctx.has_memory) };
    if has_memory { ctx.cast_mut().cast() } else { null_mut() }
}

/// Forgets all sequences. With `data`, the stored numbers are overwritten too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_clear(mem: llama_memory_t, data: bool) {
    // SAFETY: the caller's contract.
    unsafe { with_memory("llama_memory_clear", mem, (), |context| context.clear(data)) }
}

/// Removes the positions from `p0` up to but not including `p1` from a sequence, or from all if `seq_id` is negative.
/// Here and below, a negative `p0` is the start and a negative `p1` is the end. Returns false, with nothing changed,
/// if a recurrent state would have to roll back by more than `llama_n_rs_seq` tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_rm(
    mem: llama_memory_t,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
) -> bool {
    let remove = |context: &mut Context| context.remove(seq_id.try_into().ok(), positions(p0, p1));
    // SAFETY: the caller's contract.
    mem.is_null() || unsafe { with_memory("llama_memory_seq_rm", mem, false, remove) }
}

/// Copies a range of one sequence to another. In a unified cache the two then share those tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_cp(
    mem: llama_memory_t,
    seq_id_src: llama_seq_id,
    seq_id_dst: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
) {
    // SAFETY: the caller's contract.
    unsafe {
        with_memory("llama_memory_seq_cp", mem, (), |context| {
            context.copy(args::sequence(seq_id_src)?, args::sequence(seq_id_dst)?, positions(p0, p1))
        })
    }
}

/// Removes all other sequences from a unified cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_keep(mem: llama_memory_t, seq_id: llama_seq_id) {
    // SAFETY: the caller's contract.
    unsafe { with_memory("llama_memory_seq_keep", mem, (), |context| context.keep(args::sequence(seq_id)?)) }
}

/// Adds `delta` to a range's positions. Tokens that would fall below 0 are removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_add(
    mem: llama_memory_t,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
    delta: llama_pos,
) {
    // SAFETY: the caller's contract.
    unsafe {
        with_memory("llama_memory_seq_add", mem, (), |context| {
            context.shift(args::sequence(seq_id)?, positions(p0, p1), delta)
        })
    }
}

/// Divides a range's positions by `d`, rounding down.
/// Unlike upstream, the cached keys are rotated to their new positions, as by `llama_memory_seq_add`. Upstream rotates
/// them the opposite way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_div(
    mem: llama_memory_t,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
    d: i32,
) {
    // SAFETY: the caller's contract.
    unsafe {
        with_memory("llama_memory_seq_div", mem, (), |context| {
            context.divide(args::sequence(seq_id)?, positions(p0, p1), d)
        })
    }
}

/// The first position that every layer still has of the sequence, or -1 if it is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_pos_min(mem: llama_memory_t, seq_id: llama_seq_id) -> llama_pos {
    // SAFETY: the caller's contract.
    unsafe {
        with_memory("llama_memory_seq_pos_min", mem, -1, |context| {
            Ok(context.span(args::sequence(seq_id)?).map_or(-1, |(first, _)| first))
        })
    }
}

/// The sequence's last position, or -1 if it is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_pos_max(mem: llama_memory_t, seq_id: llama_seq_id) -> llama_pos {
    // SAFETY: the caller's contract.
    unsafe {
        with_memory("llama_memory_seq_pos_max", mem, -1, |context| {
            Ok(context.span(args::sequence(seq_id)?).map_or(-1, |(_, last)| last))
        })
    }
}

/// Whether `llama_memory_seq_add` and `llama_memory_seq_div` work for this model on any range. They do not if a
/// sliding-window cache is smaller than the context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_can_shift(mem: llama_memory_t) -> bool {
    // SAFETY: the caller's contract.
    unsafe { with_memory("llama_memory_can_shift", mem, false, |context| Ok(context.can_shift())) }
}
