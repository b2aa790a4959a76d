//! A model's metadata as text. Adapters show theirs in the same way.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::c_char;
use std::ptr::null;

use hearth::quantize::Recipe;
use hearth_base::Result;
use hearth_base::gguf::{Metadata, Value};

use super::{llama_model, with_model};
use crate::enums::{LLAMA_FTYPE_ALL_F32, LLAMA_FTYPE_GUESSED, llama_ftype};
use crate::{args, names};

/// The entries that C callers see, which are all but the arrays.
pub(crate) struct Scalars<'a>(pub &'a Metadata);

impl Scalars<'_> {
    pub fn count(&self) -> i32 {
        self.0.scalar_count() as i32
    }

    pub unsafe fn write_key_at(&self, index: i32, buffer: *mut c_char, size: usize) -> Result<i32> {
        // SAFETY: the caller's contract.
        unsafe { deliver(self.0.scalar(index as usize).map(|(key, _)| key.as_bytes().into()), buffer, size) }
    }

    pub unsafe fn write_value_at(&self, index: i32, buffer: *mut c_char, size: usize) -> Result<i32> {
        // SAFETY: the caller's contract.
        unsafe { deliver(self.0.scalar(index as usize).and_then(|(_, value)| text(value)), buffer, size) }
    }

    pub unsafe fn write_value_of(&self, key: *const c_char, buffer: *mut c_char, size: usize) -> Result<i32> {
        // SAFETY: the caller's contract.
        unsafe { deliver(self.0.get(&args::short_str(key, "key")?.to_string_lossy()).and_then(text), buffer, size) }
    }
}

fn text(value: &Value) -> Option<Cow<'_, [u8]>> {
    match value {
        Value::Array(_) => None,
        Value::String(bytes) => Some(bytes.into()),
        Value::F32(_) | Value::F64(_) => Some(format!("{value:.6}").into_bytes().into()),
        _ => Some(value.to_string().into_bytes().into()),
    }
}

/// Callers probe for optional keys, so a missing one is an answer and not an error.
unsafe fn deliver(text: Option<Cow<'_, [u8]>>, buffer: *mut c_char, size: usize) -> Result<i32> {
    // SAFETY: the caller's contract.
    let length = unsafe { args::write_text(text.as_deref().unwrap_or_default(), buffer, size) }?;
    Ok(if text.is_some() { length } else { -1 })
}

impl llama_model {
    /// The number of strings in the array under `key`, if there is one.
    pub fn array_len(&self, key: &str) -> Option<usize> {
        Some(self.inner.metadata().strings(key).ok()??.len())
    }

    /// One string of the array under `key`, or NULL.
    pub fn array_string(&self, key: &str, index: usize) -> Result<*const c_char> {
        let array = self.inner.metadata().array(key).ok().flatten();
        array.and_then(|array| array.string(index)).map_or(Ok(null()), |text| self.keep(text))
    }

    /// The file type that the file states, or else a guess from its commonest tensor type.
    pub fn ftype(&self) -> llama_ftype {
        if let Ok(Some(stated)) = self.inner.metadata().int("general.file_type") {
            return stated;
        }
        let mut counts = HashMap::new();
        for tensor in &self.inner.files().tensors {
            *counts.entry(tensor.spec.dtype.id()).or_insert(0) += 1;
        }
        let commonest = counts.into_iter().max_by_key(|&(id, count)| (count, id)).map(|(id, _)| id);
        let recipe = Recipe::ALL.into_iter().rfind(|recipe| Some(recipe.base().id()) == commonest);
        recipe.map_or(LLAMA_FTYPE_ALL_F32, |recipe| recipe.file_type() as llama_ftype) | LLAMA_FTYPE_GUESSED
    }
}

/// The number of metadata entries that are not arrays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_count(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { with_model("llama_model_meta_count", model, 0, |model| Ok(Scalars(model.inner.metadata()).count())) }
}

/// Writes the value under `key` as `snprintf` would, and returns its whole length. For a missing key or an array it
/// writes an empty string and returns -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_val_str(
    model: *const llama_model,
    key: *const c_char,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_meta_val_str", model, -1, |model| {
            Scalars(model.inner.metadata()).write_value_of(key, buf, buf_size)
        })
    }
}

/// Like `llama_model_meta_val_str`, for the key of entry `i`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_key_by_index(
    model: *const llama_model,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_meta_key_by_index", model, -1, |model| {
            Scalars(model.inner.metadata()).write_key_at(i, buf, buf_size)
        })
    }
}

/// Like `llama_model_meta_val_str`, for the value of entry `i`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_val_str_by_index(
    model: *const llama_model,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_meta_val_str_by_index", model, -1, |model| {
            Scalars(model.inner.metadata()).write_value_at(i, buf, buf_size)
        })
    }
}

/// Writes a description such as "llama 135M F16" as `snprintf` would, and returns its whole length, or -1.
/// Unlike upstream, the size is the number of parameters, not a guess from the number of layers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_desc(model: *const llama_model, buf: *mut c_char, buf_size: usize) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_desc", model, -1, |model| {
            let ftype = names::ftype_name(model.ftype()).to_string_lossy();
            let text = format!("{} {} {ftype}", model.inner.architecture(), model.inner.size_label());
            args::write_text(text.as_bytes(), buf, buf_size)
        })
    }
}

/// The chat template called `name`, or the default one if `name` is NULL. NULL if the model has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_chat_template(model: *const llama_model, name: *const c_char) -> *const c_char {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_chat_template", model, null(), |model| {
            let metadata = model.inner.metadata();
            let mut key = "tokenizer.chat_template".to_owned();
            if !name.is_null() {
                key = format!("{key}.{}", args::short_str(name, "name")?.to_string_lossy());
            }
            if let Some(template) = metadata.bytes(&key)? {
                return model.keep(template);
            }
            // Mistral Small 3.1 was published without its template, and callers expect this stand-in.
            let tekken = metadata.bytes("tokenizer.ggml.pre")? == Some(b"tekken");
            Ok(if name.is_null() && tekken && model.layers()? == 40 { c"mistral-v7-tekken".as_ptr() } else { null() })
        })
    }
}

/// The label of a classifier's output `i`, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_cls_label(model: *const llama_model, i: u32) -> *const c_char {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_cls_label", model, null(), |model| {
            model.array_string(&format!("{}.classifier.output_labels", model.inner.architecture()), i as usize)
        })
    }
}
