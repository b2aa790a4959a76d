//! Saving and restoring what a context remembers, in Hearth's own format. A state that is refused changes nothing.

use std::ffi::c_char;

use hearth::{Context, StateScope};
use hearth_base::{Result, ensure};

use super::{llama_context, with_context};
use crate::args;
use crate::types::{llama_seq_id, llama_token};

/// Bits that choose what a sequence's state holds.
pub type llama_state_seq_flags = u32;

pub const LLAMA_STATE_SEQ_FLAGS_NONE: llama_state_seq_flags = 0;
/// The former name of `LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY`.
pub const LLAMA_STATE_SEQ_FLAGS_SWA_ONLY: llama_state_seq_flags = 1;
/// Only what removing a sequence's latest tokens cannot bring back: a recurrent state or a sliding window.
pub const LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY: llama_state_seq_flags = 1;
/// Accepted, but the state is always written to the caller's buffer.
pub const LLAMA_STATE_SEQ_FLAGS_ON_DEVICE: llama_state_seq_flags = 2;

/// Upstream takes sequence -1 for all of them.
fn scope(seq_id: llama_seq_id, flags: llama_state_seq_flags) -> Result<StateScope> {
    Ok(match seq_id {
        -1 => StateScope::Context,
        _ if flags & LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY != 0 => StateScope::Checkpoint(args::sequence(seq_id)?),
        _ => StateScope::Sequence(args::sequence(seq_id)?),
    })
}

unsafe fn save(context: &mut Context, scope: StateScope, dst: *mut u8, size: usize) -> Result<usize> {
    let needed = context.state_size(scope)?;
    ensure!(needed <= size, "the state needs {needed} bytes, but the buffer has {size}");
    // SAFETY: the caller's contract.
    context.save_state(scope, &mut unsafe { args::slice_mut(dst, needed, "dst") }?)
}

unsafe fn save_file(
    context: &mut Context,
    scope: StateScope,
    path: *const c_char,
    tokens: *const llama_token,
    count: usize,
) -> Result<usize> {
    // SAFETY: the caller's contract.
    unsafe { context.save_state_file(scope, &args::path(path, "the path")?, args::slice(tokens, count, "tokens")?) }
}

unsafe fn load_file(
    context: &mut Context,
    scope: StateScope,
    path: *const c_char,
    tokens_out: *mut llama_token,
    capacity: usize,
    count_out: *mut usize,
) -> Result<usize> {
    // SAFETY: the caller's contract.
    unsafe {
        let (room, count) =
            (args::slice_mut(tokens_out, capacity, "tokens_out")?, args::mutable(count_out, "n_token_count_out")?);
        let (tokens, size) = context.restore_state_file(scope, &args::path(path, "the path")?, capacity)?;
        room[..tokens.len()].copy_from_slice(&tokens);
        *count = tokens.len();
        Ok(size)
    }
}

/// The bytes that `llama_state_get_data` would write now, or 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_get_size(ctx: *mut llama_context) -> usize {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_state_get_size", ctx, 0, |context| context.state_size(StateScope::Context)) }
}

/// Writes the state of all sequences. Returns the bytes written, or 0.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_get_data(ctx: *mut llama_context, dst: *mut u8, size: usize) -> usize {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_state_get_data", ctx, 0, |context| save(context, StateScope::Context, dst, size)) }
}

/// Replaces the state of all sequences. Returns the bytes read, or 0.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_set_data(ctx: *mut llama_context, src: *const u8, size: usize) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_set_data", ctx, 0, |context| {
            context.restore_state(StateScope::Context, args::slice(src, size, "src")?)
        })
    }
}

/// Writes the state of all sequences and the caller's tokens to a file, atomically.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_save_file(
    ctx: *mut llama_context,
    path_session: *const c_char,
    tokens: *const llama_token,
    n_token_count: usize,
) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_save_file", ctx, false, |context| {
            save_file(context, StateScope::Context, path_session, tokens, n_token_count).map(|_| true)
        })
    }
}

/// Restores a file from `llama_state_save_file` and gives back its tokens.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_load_file(
    ctx: *mut llama_context,
    path_session: *const c_char,
    tokens_out: *mut llama_token,
    n_token_capacity: usize,
    n_token_count_out: *mut usize,
) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_load_file", ctx, false, |context| {
            load_file(context, StateScope::Context, path_session, tokens_out, n_token_capacity, n_token_count_out)
                .map(|_| true)
        })
    }
}

/// The bytes that `llama_state_seq_get_data` would write now, or 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_get_size(ctx: *mut llama_context, seq_id: llama_seq_id) -> usize {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_state_seq_get_size", ctx, 0, |context| context.state_size(scope(seq_id, 0)?)) }
}

/// Writes one sequence's state. Returns the bytes written, or 0.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_get_data(
    ctx: *mut llama_context,
    dst: *mut u8,
    size: usize,
    seq_id: llama_seq_id,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_state_seq_get_data", ctx, 0, |context| save(context, scope(seq_id, 0)?, dst, size)) }
}

/// Replaces a sequence with a saved one, whatever number that had. Returns the bytes read, or 0.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_set_data(
    ctx: *mut llama_context,
    src: *const u8,
    size: usize,
    dest_seq_id: llama_seq_id,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_seq_set_data", ctx, 0, |context| {
            context.restore_state(scope(dest_seq_id, 0)?, args::slice(src, size, "src")?)
        })
    }
}

/// `llama_state_seq_get_size` for the part that `flags` chooses.
/// Unlike upstream, `ON_DEVICE` does not make it smaller: the state always goes to the caller's buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_get_size_ext(
    ctx: *mut llama_context,
    seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_state_seq_get_size_ext", ctx, 0, |context| context.state_size(scope(seq_id, flags)?)) }
}

/// `llama_state_seq_get_data` for the part that `flags` chooses.
/// Unlike upstream, the format is Hearth's own, and `ON_DEVICE` keeps nothing on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_get_data_ext(
    ctx: *mut llama_context,
    dst: *mut u8,
    size: usize,
    seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_seq_get_data_ext", ctx, 0, |context| save(context, scope(seq_id, flags)?, dst, size))
    }
}

/// `llama_state_seq_set_data` for the part that `flags` chooses.
/// Unlike upstream, the format is Hearth's own, and `ON_DEVICE` keeps nothing on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_set_data_ext(
    ctx: *mut llama_context,
    src: *const u8,
    size: usize,
    dest_seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_seq_set_data_ext", ctx, 0, |context| {
            context.restore_state(scope(dest_seq_id, flags)?, args::slice(src, size, "src")?)
        })
    }
}

/// Writes one sequence's state and the caller's tokens to a file, atomically. Returns its size, or 0.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_save_file(
    ctx: *mut llama_context,
    filepath: *const c_char,
    seq_id: llama_seq_id,
    tokens: *const llama_token,
    n_token_count: usize,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_seq_save_file", ctx, 0, |context| {
            save_file(context, scope(seq_id, 0)?, filepath, tokens, n_token_count)
        })
    }
}

/// Restores a file from `llama_state_seq_save_file` and gives back its tokens; if `tokens_out` is NULL, only counts
/// them. Returns the bytes read, or 0.
/// Unlike upstream, the format is Hearth's own; neither library reads the other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_load_file(
    ctx: *mut llama_context,
    filepath: *const c_char,
    dest_seq_id: llama_seq_id,
    tokens_out: *mut llama_token,
    n_token_capacity: usize,
    n_token_count_out: *mut usize,
) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_state_seq_load_file", ctx, 0, |context| {
            if tokens_out.is_null() {
                let (tokens, read) = Context::state_file_tokens(&args::path(filepath, "the path")?)?;
                *args::mutable(n_token_count_out, "n_token_count_out")? = tokens.len();
                return Ok(read);
            }
            load_file(context, scope(dest_seq_id, 0)?, filepath, tokens_out, n_token_capacity, n_token_count_out)
        })
    }
}
