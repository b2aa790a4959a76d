//! Models: the handle, and loading and saving.

pub mod metadata;
mod offload;
pub mod params;
pub mod shape;

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::c_char;
use std::io::Write;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use hearth::{Depth, LoadOptions, Model, Source};
use hearth_base::gguf::Writer;
use hearth_base::sys::{AtomicFile, try_filled};
use hearth_base::{Result, ensure, err};

use crate::ggml::{gguf_context, host_function};
use crate::vocab::llama_vocab;
use crate::{adapter, args, guard};
use params::llama_model_params;

/// A loaded model. Any number of threads and contexts may share it.
pub struct llama_model {
    pub(crate) inner: Arc<Model>,
    vocab: llama_vocab,
    /// The trained context, which a context's YaRN scaling can stretch.
    pub(crate) context_length: AtomicUsize,
    /// Strings that callers hold pointers to, by the address and length of the original.
    strings: Mutex<HashMap<(usize, usize), Vec<u8>>>,
    /// Whether the caller has given up its share. Contexts hold the others.
    released: AtomicBool,
}

impl llama_model {
    /// A further share of the model behind a handle.
    pub(crate) unsafe fn share(model: *const Self) -> Result<Arc<Self>> {
        ensure!(!model.is_null(), "model is NULL");
        // SAFETY: every handle comes from `Arc::into_raw`, and this one is live.
        unsafe {
            Arc::increment_strong_count(model);
            Ok(Arc::from_raw(model))
        }
    }

    /// The bytes of the weights.
    pub fn bytes(&self) -> u64 {
        self.inner.bytes()
    }

    /// A C string that lives as long as the model, from `text` in its metadata.
    fn keep(&self, text: &[u8]) -> Result<*const c_char> {
        let mut strings = self.strings.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = match strings.entry((text.as_ptr().addr(), text.len())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mut copy = try_filled(text.len() + 1, 0)?;
                copy[..text.len()].copy_from_slice(text);
                entry.insert(copy)
            }
        };
        Ok(kept.as_ptr().cast())
    }
}

impl Drop for llama_model {
    fn drop(&mut self) {
        adapter::release_all_of(&self.inner);
    }
}

/// Runs the export `function` on the model behind a handle.
pub unsafe fn with_model<T>(
    function: &str,
    model: *const llama_model,
    failure: T,
    body: impl FnOnce(&llama_model) -> Result<T>,
) -> T {
    // SAFETY: the caller's contract.
    guard(function, failure, || body(unsafe { args::reference(model, "model") }?))
}

unsafe fn load(source: Source<'_>, params: &llama_model_params) -> Result<*mut llama_model> {
    let mut progress = |share| {
        // SAFETY: the callback and its data are the caller's, and live for this call.
        params.progress_callback.is_none_or(|report| unsafe { report(share, params.progress_callback_user_data) })
    };
    // SAFETY: the caller's contract.
    let mut options = unsafe { params.options() }?;
    options.progress = Some(&mut progress);
    if let (Source::Path(path), Depth::Weights, true) = (&source, options.depth, options.offload.layers != Some(0)) {
        options.offload.keep_free = offload::projector_bytes(path);
    }
    Model::load(source, options).map(handle)
}

fn handle(inner: Arc<Model>) -> *mut llama_model {
    let model = llama_model {
        vocab: llama_vocab::new(Arc::clone(inner.vocab())),
        context_length: inner.spec().map_or(0, |spec| spec.context_length).into(),
        inner,
        strings: Mutex::default(),
        released: false.into(),
    };
    Arc::into_raw(Arc::new(model)).cast_mut()
}

/// The body of `llama_model_load_from_file`.
pub unsafe fn load_from_file(path_model: *const c_char, params: &llama_model_params) -> *mut llama_model {
    // SAFETY: the caller's contract.
    guard("llama_model_load_from_file", null_mut(), || unsafe {
        load(Source::Path(&args::path(path_model, "path_model")?), params)
    })
}

/// The body of `llama_model_load_from_file_ptr`.
pub unsafe fn load_from_stream(file: *mut libc::FILE, params: &llama_model_params) -> *mut llama_model {
    // SAFETY: the caller's contract.
    guard("llama_model_load_from_file_ptr", null_mut(), || unsafe {
        args::with_stream(file, |source| load(source, params))
    })
}

/// The body of `llama_model_load_from_splits`.
pub unsafe fn load_from_splits(
    paths: *mut *const c_char,
    count: usize,
    params: &llama_model_params,
) -> *mut llama_model {
    // SAFETY: the caller's contract.
    guard("llama_model_load_from_splits", null_mut(), || unsafe {
        let paths = args::list(paths, count, u16::MAX.into(), "paths")?.iter().map(|&path| args::path(path, "a path"));
        load(Source::Splits(&paths.collect::<Result<Vec<_>>>()?), params)
    })
}

/// The body of `llama_model_init_from_user`. The program's ggml writes the header of the file that `metadata` describes.
pub unsafe fn load_from_metadata(metadata: *const gguf_context, params: &llama_model_params) -> *mut llama_model {
    type Size = unsafe extern "C" fn(*const gguf_context) -> usize;
    type Data = unsafe extern "C" fn(*const gguf_context, *mut u8);
    // SAFETY: the caller's contract, and these are the signatures in `gguf.h`.
    guard("llama_model_init_from_user", null_mut(), || unsafe {
        ensure!(params.no_alloc, "Hearth does not support weights from a callback; only no_alloc is served");
        ensure!(!metadata.is_null(), "metadata is NULL");
        let functions = host_function::<Size>(c"gguf_get_meta_size").zip(host_function::<Data>(c"gguf_get_meta_data"));
        let (size, data) = functions.ok_or_else(|| err!("the program's ggml cannot be reached"))?;
        let mut header = try_filled(size(metadata), 0)?;
        data(metadata, header.as_mut_ptr());
        let mut file = tempfile::tempfile()?;
        file.write_all(&header)?;
        let options = LoadOptions { depth: Depth::Header, ..params.options()? };
        Ok(handle(Model::load(Source::File { file: &file, offset: 0 }, options)?))
    })
}

/// Frees a model, with its vocabulary and adapters, once its last context is freed too. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_free(model: *mut llama_model) {
    // SAFETY: the handle comes from `Arc::into_raw`, and the flag lets the caller's share go only once.
    guard("llama_model_free", (), || unsafe {
        if let Some(live) = model.as_ref() {
            ensure!(!live.released.swap(true, Ordering::AcqRel), "the model has already been freed");
            drop(Arc::from_raw(model));
        }
        Ok(())
    })
}

/// Writes the model's metadata, with its overrides, and its tensors as one file, atomically.
/// Unlike upstream, it refuses a pipe, a device or a read-only file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_save_to_file(model: *const llama_model, path_model: *const c_char) {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_save_to_file", model, (), |model| {
            let files = model.inner.files();
            let metadata = files.metadata.unsplit()?;
            let specs: Vec<_> = files.tensors.iter().map(|tensor| tensor.spec.clone()).collect();
            let file = AtomicFile::create(&args::path(path_model, "path_model")?)?;
            let mut writer = Writer::new(file, files.magic, &metadata, &specs)?;
            for tensor in &files.tensors {
                writer.write(tensor.data().ok_or_else(|| err!("the file lacks the data of {}", tensor.spec.name))?)?;
            }
            writer.finish()?.commit()
        })
    }
}

/// The model's vocabulary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_get_vocab(model: *const llama_model) -> *const llama_vocab {
    // SAFETY: the caller's contract.
    unsafe { with_model("llama_model_get_vocab", model, null(), |model| Ok(&raw const model.vocab)) }
}
