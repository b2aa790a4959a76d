//! Contexts: the handle, its sizes and its switches.

mod eval;
mod fit;
pub mod hidden;
pub mod memory;
pub mod outputs;
pub mod params;
pub mod perf;
pub mod sampled;
mod session;
pub mod state;
mod threadpool;

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use hearth::{Context, ContextOptions};
use hearth_base::{Result, bail};

use crate::enums::{self, LLAMA_POOLING_TYPE_UNSPECIFIED};
use crate::ggml::{ggml_abort_callback, ggml_threadpool_t};
use crate::model::llama_model;
use crate::types::llama_token;
use crate::{args, guard};
pub use outputs::with_logits;
use params::{POOLINGS, llama_context_params, threads};
pub(crate) use session::Session;
use session::SharedSession;

/// One user's sequences, caches and threads on a model. Calls from several threads take turns.
pub struct llama_context {
    model: Arc<llama_model>,
    /// The options at creation. Their sizes never change, so they can be read while a decode runs.
    sizes: ContextOptions,
    has_memory: bool,
    timed: bool,
    /// Every token id in order, made when it is first asked for.
    all_tokens: OnceLock<Vec<llama_token>>,
    session: Arc<SharedSession>,
    /// For an assistant: the address of the context that it drafts for, and that one's session, which it keeps alive.
    target: Option<(usize, Arc<SharedSession>)>,
}

impl llama_context {
    /// Waits for the context and runs `body` on it. An assistant first catches up with its target.
    pub(crate) fn lock<T>(&self, body: impl FnOnce(&mut Session) -> T) -> Result<T> {
        self.session.lock(|session| {
            if let Some((_, target)) = &self.target {
                target.lock(|target| session.context.follow(&mut target.context))??;
            }
            Ok(body(session))
        })?
    }
}

/// Runs the export `function` on the context behind a handle, once it is free.
pub unsafe fn with_context<T>(
    function: &str,
    ctx: *const llama_context,
    failure: T,
    body: impl FnOnce(&mut Context) -> Result<T>,
) -> T {
    // SAFETY: the caller's contract.
    guard(function, failure, || unsafe { args::reference(ctx, "ctx") }?.lock(|session| body(&mut session.context))?)
}

/// Runs an export that reads what never changes, without waiting.
unsafe fn fixed<T>(function: &str, ctx: *const llama_context, failure: T, read: impl FnOnce(&llama_context) -> T) -> T {
    // SAFETY: the caller's contract.
    guard(function, failure, || unsafe { args::reference(ctx, "ctx") }.map(read))
}

/// The body of `llama_init_from_model`.
pub unsafe fn create(model: *mut llama_model, params: &llama_context_params) -> *mut llama_context {
    // SAFETY: the caller's contract.
    unsafe { create_adjusted(model, params, |options| options) }
}

/// The same for a version that behaves in a way which its parameters do not state.
pub unsafe fn create_adjusted(
    model: *mut llama_model,
    params: &llama_context_params,
    adjust: impl FnOnce(ContextOptions) -> ContextOptions,
) -> *mut llama_context {
    guard("llama_init_from_model", null_mut(), || {
        // SAFETY: the caller's contract.
        let model = unsafe { llama_model::share(model) }?;
        let (options, is_assistant) = (adjust(params.options()?), model.inner.spec().is_some_and(|it| it.is_assistant));
        // SAFETY: the caller's contract. Other models do not read the field.
        let target = if is_assistant { unsafe { params.ctx_other.as_ref() } } else { None };
        let mut context = match target {
            Some(target) => target.lock(|target| Context::assisting(&model.inner, options, &target.context))??,
            None if is_assistant => {
                bail!("an assistant needs ctx_other; this is expected while a host fits its memory")
            }
            None => Context::new(params.model_to_run(&model.inner)?, options)?,
        };
        context.set_abort(abort_check(params.abort_callback, params.abort_callback_data));
        eval::attach(&mut context, params.cb_eval, params.cb_eval_user_data)?;
        // llama-server caps its slots at the trained length, so that has to follow the scaling.
        if let Some(length) = model.inner.spec().and_then(|spec| params.stretched_length(spec)) {
            model.context_length.store(length, Ordering::Relaxed);
        }
        Ok(Box::into_raw(Box::new(llama_context {
            model,
            sizes: *context.options(),
            has_memory: context.has_memory(),
            timed: !params.no_perf,
            all_tokens: OnceLock::new(),
            session: Arc::new(SharedSession::new(context)),
            target: target.map(|target| (params.ctx_other.expose_provenance(), Arc::clone(&target.session))),
        })))
    })
}

/// The body of `llama_get_ctx_other`.
pub unsafe fn target_of(ctx: *const llama_context) -> *mut llama_context {
    let address = |ctx: &llama_context| ctx.target.as_ref().map_or(0, |(address, _)| *address);
    // SAFETY: the caller's contract.
    std::ptr::with_exposed_provenance_mut(unsafe { fixed("llama_get_ctx_other", ctx, 0, address) })
}

fn abort_check(callback: ggml_abort_callback, data: *mut c_void) -> Option<Box<dyn FnMut() -> bool + Send>> {
    let (callback, address) = (callback?, data.expose_provenance());
    // SAFETY: the host keeps its callback and data alive for as long as they are set.
    Some(Box::new(move || unsafe { callback(std::ptr::with_exposed_provenance_mut(address)) }))
}

/// Frees a context and its memory. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_free(ctx: *mut llama_context) {
    // SAFETY: the handle comes from `Box::into_raw`, and the lock waits for a call that is under way.
    guard("llama_free", (), || unsafe {
        if let Some(live) = ctx.as_ref() {
            live.session.lock(|_| ())?;
            drop(Box::from_raw(ctx));
        }
        Ok(())
    })
}

/// The context's model, which stays usable through this pointer even if it was freed first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_model(ctx: *const llama_context) -> *const llama_model {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_get_model", ctx, null(), |ctx| Arc::as_ptr(&ctx.model)) }
}

/// The tokens that all sequences together can hold: the requested number, rounded up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_ctx(ctx: *const llama_context) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_n_ctx", ctx, 0, |ctx| ctx.sizes.context as u32) }
}

/// The tokens that one sequence can hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_ctx_seq(ctx: *const llama_context) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_n_ctx_seq", ctx, 0, |ctx| ctx.sizes.sequence_length() as u32) }
}

/// The most tokens in one batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_batch(ctx: *const llama_context) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_n_batch", ctx, 0, |ctx| ctx.sizes.batch as u32) }
}

/// The most tokens that pass through the layers together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_ubatch(ctx: *const llama_context) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_n_ubatch", ctx, 0, |ctx| ctx.sizes.ubatch as u32) }
}

/// The number of sequences.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_seq_max(ctx: *const llama_context) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_n_seq_max", ctx, 0, |ctx| ctx.sizes.sequences as u32) }
}

/// How many tokens a recurrent state can roll back; 0 for a model without one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_rs_seq(ctx: *const llama_context) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { fixed("llama_n_rs_seq", ctx, 0, |ctx| ctx.sizes.rollback as u32) }
}

/// How embeddings are pooled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_pooling_type(ctx: *const llama_context) -> enums::llama_pooling_type {
    // SAFETY: the caller's contract.
    unsafe {
        fixed("llama_pooling_type", ctx, LLAMA_POOLING_TYPE_UNSPECIFIED, |ctx| {
            let entry = POOLINGS.iter().find(|(_, pooling)| ctx.sizes.pooling == Some(*pooling));
            entry.map_or(LLAMA_POOLING_TYPE_UNSPECIFIED, |(id, _)| *id)
        })
    }
}

/// Sets the threads for single tokens and for batches. 0 or less is one for each performance core.
/// Unlike upstream, no more threads run than there are usable CPUs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_n_threads(ctx: *mut llama_context, n_threads: i32, n_threads_batch: i32) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_set_n_threads", ctx, (), |context| {
            context.set_threads(threads(n_threads), threads(n_threads_batch));
            Ok(())
        })
    }
}

/// The threads set for single tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_threads(ctx: *mut llama_context) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_n_threads", ctx, 0, |context| Ok(context.threads()[0] as i32)) }
}

/// The threads set for batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_n_threads_batch(ctx: *mut llama_context) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_n_threads_batch", ctx, 0, |context| Ok(context.threads()[1] as i32)) }
}

/// Sets whether later batches output embeddings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_embeddings(ctx: *mut llama_context, embeddings: bool) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_set_embeddings", ctx, (), |context| {
            context.set_embeddings(embeddings);
            Ok(())
        })
    }
}

/// Sets whether a token attends only to earlier ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_causal_attn(ctx: *mut llama_context, causal_attn: bool) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_set_causal_attn", ctx, (), |context| {
            context.set_causal(causal_attn);
            Ok(())
        })
    }
}

/// Sets a callback that is asked between layers, on the decoding thread, whether to stop. NULL removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_abort_callback(
    ctx: *mut llama_context,
    abort_callback: ggml_abort_callback,
    abort_callback_data: *mut c_void,
) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_set_abort_callback", ctx, (), |context| {
            context.set_abort(abort_check(abort_callback, abort_callback_data));
            Ok(())
        })
    }
}

/// Waits for a call that another thread is making. A decode has finished when it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_synchronize(ctx: *mut llama_context) {
    // SAFETY: the caller's contract.
    unsafe { with_context("llama_synchronize", ctx, (), |_| Ok(())) }
}

/// Binds the context's threads to the CPU masks of ggml's pools: the first for single tokens, and the second, if not
/// NULL, for batches. The pools' own threads and priorities are not used. Masks need Linux.
/// Unlike upstream, only the pools' CPU masks are used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_attach_threadpool(
    ctx: *mut llama_context,
    threadpool: ggml_threadpool_t,
    threadpool_batch: ggml_threadpool_t,
) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_attach_threadpool", ctx, (), |context| {
            let single = threadpool::binding_of(threadpool);
            let batch =
                if threadpool_batch.is_null() { single.clone() } else { threadpool::binding_of(threadpool_batch) };
            context.bind_threads(single, batch);
            Ok(())
        })
    }
}

/// Frees the context's threads from the masks of `llama_attach_threadpool`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_detach_threadpool(ctx: *mut llama_context) {
    // SAFETY: the caller's contract.
    unsafe {
        with_context("llama_detach_threadpool", ctx, (), |context| {
            context.bind_threads(None, None);
            Ok(())
        })
    }
}
