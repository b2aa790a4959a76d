//! Inner C++ functions of upstream that node-llama-cpp's addon calls. Those for grammars are in `grammar.rs`.

use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use hearth::model::ARCHITECTURES;
use hearth_base::sys::process::once;
use hearth_capi::context::{llama_context, with_context};
use hearth_capi::cxx::{BreakdownMap, CxxString, CxxVector};
use hearth_capi::internals::architecture_id;
use hearth_capi::model::{llama_model, with_model};
use hearth_capi::{args, export_returning_object, guard};
use hearth_versions::Version;

/// The id of an architecture.
/// Unlike upstream, it knows only those that Hearth serves, under ids of its own.
#[unsafe(export_name = "_Z20llm_arch_from_stringRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")]
pub unsafe extern "C" fn llm_arch_from_string(name: *const CxxString) -> i32 {
    // SAFETY: the caller's contract.
    unsafe { architecture_id(Version::REFERENCE, name) }
}

/// The name for one of those ids, or NULL.
/// Unlike upstream, it knows only the architectures that Hearth serves.
#[unsafe(export_name = "_Z13llm_arch_name8llm_arch")]
pub extern "C" fn llm_arch_name(id: i32) -> *const c_char {
    static NAMES: OnceLock<Vec<CString>> = OnceLock::new();
    guard("llm_arch_name", null(), || {
        let names = once(&NAMES, || ARCHITECTURES.iter().map(|it| CString::new(it.name).unwrap_or_default()).collect());
        Ok(names.get(id as usize).map_or(null(), |name| name.as_ptr()))
    })
}

/// All those ids.
/// Unlike upstream, it lists only the architectures that Hearth serves.
unsafe extern "C" fn llm_arch_all(ids: *mut CxxVector<i32>) -> *mut CxxVector<i32> {
    let all =
        guard("llm_arch_all", CxxVector::EMPTY, || CxxVector::copy_of(&Vec::from_iter(0..ARCHITECTURES.len() as i32)));
    // SAFETY: `ids` is the storage that C++ provides for the result.
    unsafe { ids.write(all) };
    ids
}

export_returning_object! {
    "_Z12llm_arch_allv" => fn llm_arch_all() -> CxxVector<i32>
}

/// False: every architecture that Hearth serves can have attention.
#[unsafe(export_name = "_Z21llm_arch_is_recurrentRK8llm_arch")]
pub extern "C" fn llm_arch_is_recurrent(_id: *const i32) -> bool {
    false
}

/// Whether the architecture keeps a recurrent state beside its attention.
#[unsafe(export_name = "_Z18llm_arch_is_hybridRK8llm_arch")]
pub unsafe extern "C" fn llm_arch_is_hybrid(id: *const i32) -> bool {
    guard("llm_arch_is_hybrid", false, || {
        // SAFETY: the caller's contract.
        let id = *unsafe { args::reference(id, "id") }?;
        Ok(ARCHITECTURES.get(id as usize).is_some_and(|it| it.family.is_hybrid()))
    })
}

/// The bytes of the weights.
/// Unlike upstream, it counts them all as host memory.
unsafe extern "C" fn llama_model_memory_breakdown(
    map: *mut BreakdownMap,
    model: *const llama_model,
) -> *mut BreakdownMap {
    // SAFETY: the caller's contract; `map` is the storage that C++ provides for the result.
    unsafe {
        let sizes =
            with_model("llama_model::memory_breakdown", model, None, |model| Ok(Some([model.bytes() as usize])));
        BreakdownMap::build(map, sizes);
    }
    map
}

export_returning_object! {
    "_ZNK11llama_model16memory_breakdownEv" => fn llama_model_memory_breakdown(model: *const llama_model) -> BreakdownMap
}

/// The bytes of the weights, the caches and the scratch space.
/// Unlike upstream, it counts them all as host memory.
unsafe extern "C" fn llama_context_memory_breakdown(
    map: *mut BreakdownMap,
    ctx: *const llama_context,
) -> *mut BreakdownMap {
    // SAFETY: the caller's contract; `map` is the storage that C++ provides for the result.
    unsafe {
        let footprint =
            with_context("llama_context::memory_breakdown", ctx, None, |context| Ok(Some(context.footprint())));
        BreakdownMap::build_for_context(map, footprint);
    }
    map
}

export_returning_object! {
    "_ZNK13llama_context16memory_breakdownEv" => fn llama_context_memory_breakdown(ctx: *const llama_context) -> BreakdownMap
}
