//! Saved state. The first three bytes pick a model and its context, a scope and a way in; the rest is the state.

use std::sync::LazyLock;

use hearth_capi::context::memory::{llama_get_memory, llama_memory_seq_cp};
use hearth_capi::context::params::llama_context_params;
use hearth_capi::context::state::*;

use crate::host::{self, Context, Model, attempt, small_context};
use crate::models;

/// Plain attention, windows, recurrent layers, and an encoder.
static MODELS: LazyLock<[Model; 4]> =
    LazyLock::new(|| ["llama", "gpt-oss", "qwen35", "t5"].map(|arch| Model::copied(&models::file(arch))));

/// The whole context, a sequence and a checkpoint.
const SCOPES: [(i32, u32); 3] = [(-1, 0), (1, 0), (1, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)];
const BUFFER: u8 = 0;
const FILE: u8 = 1;
/// A buffer whose stated length is put right, so that bytes can be added or taken away.
const MENDED: u8 = 2;

/// A context with a few tokens in two sequences.
fn context(choice: u8) -> Context {
    let params = llama_context_params { n_seq_max: 2, kv_unified: choice & 4 != 0, ..small_context() };
    let context = MODELS[usize::from(choice % 4)].context(&params).unwrap();
    assert!(context.restart() && context.decode(&mut [7]));
    // SAFETY: the context is live.
    unsafe { llama_memory_seq_cp(llama_get_memory(context.0), 0, 1, -1, -1) };
    context
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (choice, scope) in (0..8).flat_map(|choice| [0, 1, 2].map(|scope| (choice, scope))) {
        let (context, (seq, flags), path) = (context(choice), SCOPES[usize::from(scope)], host::scratch("seed"));
        let mut state = vec![0; 1 << 16];
        // SAFETY: the context is live, and the buffers are as long as stated.
        unsafe {
            let len = llama_state_seq_get_data_ext(context.0, state.as_mut_ptr(), state.len(), seq, flags);
            seeds.push([&[choice, scope, [BUFFER, MENDED][usize::from(choice / 4)]], &state[..len]].concat());
            llama_state_seq_save_file(context.0, host::c_path(&path).as_ptr(), seq, [0, 7].as_ptr(), 2);
        }
        seeds.push([vec![choice, scope, FILE], std::fs::read(path).unwrap()].concat());
    }
    seeds
}

pub fn run(input: &[u8]) -> bool {
    let [choice, scope, way, state @ ..] = input else { return false };
    let (context, (seq, flags), mut state) = (context(*choice), SCOPES[usize::from(scope % 3)], state.to_vec());
    let (before, len) = (context.state(), state.len());
    if let Some(stated) = state.get_mut(8..16).filter(|_| way % 3 == MENDED) {
        stated.copy_from_slice(&(len as u64).to_le_bytes());
    }
    // SAFETY: the context is live, and the buffers are as long as stated.
    let restored = attempt(|| unsafe {
        if way % 3 != FILE {
            return llama_state_seq_set_data_ext(context.0, state.as_ptr(), len, seq, flags) > 0;
        }
        let path = host::c_path(&host::write("state", &state));
        llama_state_seq_load_file(context.0, path.as_ptr(), seq, [0; 16].as_mut_ptr(), 16, &mut 0) > 0
    });
    let after = context.state();
    if !restored {
        assert!(after == before, "a refused state changed the context");
        return false;
    }
    // SAFETY: as above.
    unsafe {
        assert!(attempt(|| llama_state_set_data(context.0, after.as_ptr(), after.len()) == after.len()));
        context.decode(&mut [1, 2]);
        llama_memory_seq_cp(llama_get_memory(context.0), 1, 0, -1, -1);
    }
    context.decode(&mut [3]);
    assert!(context.restart());
    true
}
