//! A model's sizes and kind. Each is 0 or false for NULL, and for a model loaded with `vocab_only`.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use hearth::model::{Spec, Weight};
use hearth_base::{Result, err};
use hearth_cpu::RopePairs;

use super::{llama_model, with_model};
use crate::enums::{
    self, LLAMA_ROPE_TYPE_IMROPE, LLAMA_ROPE_TYPE_MROPE, LLAMA_ROPE_TYPE_NEOX, LLAMA_ROPE_TYPE_NONE,
    LLAMA_ROPE_TYPE_NORM,
};
use crate::ggml::ggml_backend_dev_t;
use crate::types::{LLAMA_TOKEN_NULL, llama_token};

/// Runs an export that reads the model's spec, or gives `absent` where there is none.
unsafe fn of_spec<T: Copy>(function: &str, model: *const llama_model, absent: T, read: impl FnOnce(&Spec) -> T) -> T {
    // SAFETY: the caller's contract.
    unsafe { with_model(function, model, absent, |model| Ok(model.inner.spec().map_or(absent, read))) }
}

impl llama_model {
    /// The count under the architecture's key `name`, or 0.
    pub fn count(&self, name: &str) -> Result<i32> {
        if self.inner.spec().is_none() {
            return Ok(0);
        }
        Ok(self.inner.metadata().int(&format!("{}.{name}", self.inner.architecture()))?.unwrap_or(0))
    }

    /// Callers take the layers to be those of one stack, without the multi-token prediction ones.
    pub(super) fn layers(&self) -> Result<i32> {
        Ok(self.count("block_count")?.saturating_sub(self.draft_layers()?))
    }

    /// The layers for multi-token prediction, unless the file only states them and all its layers are ordinary ones.
    pub fn draft_layers(&self) -> Result<i32> {
        let all = self.count("block_count")? as usize;
        let has_none = self.inner.spec().is_some_and(|spec| spec.state_width().is_none() && spec.layers.len() == all);
        if has_none { Ok(0) } else { self.count("nextn_predict_layers") }
    }

    /// The token embeddings, one row per token.
    pub fn embedding_table(&self) -> Result<&Weight> {
        let spec = self.inner.spec().ok_or_else(|| err!("the model was loaded without its weights"))?;
        Ok(&spec.embedding.tokens)
    }
}

/// The context length that the model was trained on, or that YaRN scaling has stretched it to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_ctx_train(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_n_ctx_train", model, 0, |model| {
            Ok(model.context_length.load(Ordering::Relaxed).min(i32::MAX as usize) as i32)
        })
    }
}

/// The width of the residual stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_embd(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { of_spec("llama_model_n_embd", model, 0, |spec| spec.width as i32) }
}

/// The width of an embedding passed as input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_embd_inp(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { of_spec("llama_model_n_embd_inp", model, 0, |spec| spec.input_width() as i32) }
}

/// The width of an embedding that the model outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_embd_out(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { of_spec("llama_model_n_embd_out", model, 0, |spec| spec.output_width() as i32) }
}

/// The attention heads of the first layer that has any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_head(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_n_head", model, 0, |spec| {
            spec.first_attention().map_or(0, |attention| attention.heads as i32)
        })
    }
}

/// The key and value heads of the first layer that has any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_head_kv(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_n_head_kv", model, 0, |spec| {
            spec.first_attention().map_or(0, |attention| spec.caches[attention.cache].kv_heads as i32)
        })
    }
}

/// The length of the sliding attention window, or 0. It is 0 where pools keep what the window drops.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_swa(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_n_swa", model, 0, |spec| {
            spec.window.filter(|_| spec.pool_sizes == [0; 2]).unwrap_or(0) as i32
        })
    }
}

/// The number of layers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_layer(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { with_model("llama_model_n_layer", model, 0, llama_model::layers) }
}

/// The number of scores that rank pooling gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_cls_out(model: *const llama_model) -> u32 {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_n_cls_out", model, 0, |spec| {
            let output = spec.classifier.as_ref().and_then(|classifier| classifier.output.as_ref());
            output.map_or(1, |output| output.weight.rows as u32)
        })
    }
}

/// How the model applies RoPE, if it does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_rope_type(model: *const llama_model) -> enums::llama_rope_type {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_rope_type", model, LLAMA_ROPE_TYPE_NONE, |spec| match spec.ropes.first() {
            None => LLAMA_ROPE_TYPE_NONE,
            Some(rope) if rope.sections.is_some() && rope.is_interleaved => LLAMA_ROPE_TYPE_IMROPE,
            Some(rope) if rope.sections.is_some() => LLAMA_ROPE_TYPE_MROPE,
            Some(rope) if rope.pairs == RopePairs::Adjacent => LLAMA_ROPE_TYPE_NORM,
            Some(_) => LLAMA_ROPE_TYPE_NEOX,
        })
    }
}

/// The factor on positions that the model was trained with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_rope_freq_scale_train(model: *const llama_model) -> f32 {
    // SAFETY: the caller's contract.
    unsafe { of_spec("llama_model_rope_freq_scale_train", model, 0.0, |spec| spec.rope_training.scale) }
}

/// The bytes of all tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_size(model: *const llama_model) -> u64 {
    // SAFETY: the caller's contract.
    unsafe { with_model("llama_model_size", model, 0, |model| Ok(model.inner.bytes())) }
}

/// The number of weights in all tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_n_params(model: *const llama_model) -> u64 {
    // SAFETY: the caller's contract.
    unsafe { with_model("llama_model_n_params", model, 0, |model| Ok(model.inner.parameters())) }
}

/// Whether input must go through `llama_encode`. An embedding model such as BERT takes it through `llama_decode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_has_encoder(model: *const llama_model) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_has_encoder", model, false, |model| {
            Ok(matches!(model.inner.architecture(), "t5" | "t5encoder"))
        })
    }
}

/// Whether the model takes `llama_decode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_has_decoder(model: *const llama_model) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        with_model("llama_model_has_decoder", model, false, |model| Ok(model.inner.architecture() != "t5encoder"))
    }
}

/// The token that starts an encoder-decoder model's output, or `LLAMA_TOKEN_NULL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_decoder_start_token(model: *const llama_model) -> llama_token {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_decoder_start_token", model, LLAMA_TOKEN_NULL, |spec| {
            spec.decoder_start.unwrap_or(LLAMA_TOKEN_NULL)
        })
    }
}

/// Whether every layer keeps a recurrent state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_is_recurrent(model: *const llama_model) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_is_recurrent", model, false, |spec| {
            spec.is_recurrent() && spec.first_attention().is_none()
        })
    }
}

/// Whether the model has both recurrent and attention layers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_is_hybrid(model: *const llama_model) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        of_spec("llama_model_is_hybrid", model, false, |spec| spec.is_recurrent() && spec.first_attention().is_some())
    }
}

/// The experts in each layer, or 0.
#[unsafe(export_name = "_Z20llama_model_n_expertPK11llama_model")]
pub unsafe extern "C" fn llama_model_n_expert(model: *const llama_model) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { with_model("llama_model_n_expert", model, 0, |model| model.count("expert_count")) }
}

/// False: Hearth loads no diffusion models.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_is_diffusion(_model: *const llama_model) -> bool {
    false
}

/// Unlike upstream, it is always 0, because Hearth's GPUs are not ggml devices. `--fit` then only shortens the context.
#[unsafe(export_name = "_Z21llama_model_n_devicesPK11llama_model")]
pub extern "C" fn llama_model_n_devices(_model: *const llama_model) -> i32 {
    0
}

/// Unlike upstream, it is always NULL, since `llama_model_n_devices` is 0.
#[unsafe(export_name = "_Z22llama_model_get_devicePK11llama_modeli")]
pub extern "C" fn llama_model_get_device(_model: *const llama_model, _index: i32) -> ggml_backend_dev_t {
    null_mut()
}
