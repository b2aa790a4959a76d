//! What came after b9222, and is otherwise in 1.0. Most of it had C++ linkage at first.

use std::ffi::{c_char, c_void};

use crate::renamed::aliases;
use crate::{VERSION, entry_points, llama_batch_ext, llama_context, llama_model};

#[unsafe(no_mangle)]
pub extern "C" fn llama_version() -> *const c_char {
    concat!(env!("HEARTH_ADAPTER_FOR"), "\0").as_ptr().cast()
}

#[unsafe(export_name = "_Z20llm_arch_from_stringRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")]
pub unsafe extern "C" fn llm_arch_from_string(name: *const c_void) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { (entry_points().architecture_id)(VERSION, name) }
}

/// These builds have no `mmap+mlock`, so direct I/O has its number.
#[cfg(four_load_modes)]
#[unsafe(no_mangle)]
pub extern "C" fn llama_load_mode_name(load_mode: u32) -> *const c_char {
    [c"none", c"mmap", c"mlock", c"dio"].get(load_mode as usize).unwrap_or(&c"unknown").as_ptr()
}

aliases! {
    "_Z26llama_set_embeddings_nextnP13llama_contextbb" =
        llama_set_embeddings_nextn(ctx: *mut llama_context, value: bool, masked: bool);
    "_Z26llama_get_embeddings_nextnP13llama_context" = llama_get_embeddings_nextn(ctx: *mut llama_context) -> *mut f32;
    "_Z30llama_get_embeddings_nextn_ithP13llama_contexti" =
        llama_get_embeddings_nextn_ith(ctx: *mut llama_context, i: i32) -> *mut f32;
    "_Z19llama_get_ctx_otherP13llama_context" = llama_get_ctx_other(ctx: *mut llama_context) -> *mut llama_context;
    "_Z28llama_set_nextn_layer_offsetP13llama_contexti" =
        llama_set_nextn_layer_offset(ctx: *mut llama_context, offset: i32);
    "_Z28llama_model_target_layer_idsPK11llama_model" =
        llama_model_target_layer_ids(model: *const llama_model) -> *const i32;
    "_Z30llama_model_target_layer_ids_nPK11llama_model" =
        llama_model_target_layer_ids_n(model: *const llama_model) -> u32;
    "_Z30llama_set_embeddings_layer_inpP13llama_contextjb" =
        llama_set_embeddings_layer_inp(ctx: *mut llama_context, layer: u32, value: bool);
    "_Z30llama_get_embeddings_layer_inpP13llama_contextj" =
        llama_get_embeddings_layer_inp(ctx: *mut llama_context, layer: u32) -> *mut f32;
    "_Z34llama_set_embeddings_layer_inp_devP13llama_contextb" =
        llama_set_embeddings_layer_inp_dev(ctx: *mut llama_context, value: bool);
    "_Z33llama_model_dflash_selector_top_kPK11llama_model" =
        llama_model_dflash_selector_top_k(model: *const llama_model) -> i32;
    "_Z23llama_supports_embd_rowPK13llama_context" = llama_supports_embd_row(ctx: *const llama_context) -> bool;
    "_Z28llama_batch_ext_add_embd_rowP15llama_batch_extii" =
        llama_batch_ext_add_embd_row(batch: *mut llama_batch_ext, seq_id: i32, row: i32) -> i32;
}
