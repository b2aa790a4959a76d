//! Any order of calls, with any arguments. Afterwards each context must still decode.

use std::ptr::null_mut;
use std::sync::LazyLock;

use hearth_capi::adapter::*;
use hearth_capi::batch::{llama_batch, llama_decode, llama_encode};
use hearth_capi::context::memory::*;
use hearth_capi::context::outputs::*;
use hearth_capi::context::params::llama_context_params;
use hearth_capi::context::state::*;
use hearth_capi::context::*;
use hearth_capi::enums::*;
use hearth_capi::model::llama_model_get_vocab;

use super::samplers::Samplers;
use crate::batch_ext::*;
use crate::choices::Choices;
use crate::host::{self, Context, Model, attempt, small_context};
use crate::models;

const MAX_CALLS: usize = 100;
const WIDTH: usize = 32;
/// With M-RoPE, the caller owes this many positions for each embedding, as in llama.cpp.
const AXES: usize = 4;

static MODELS: LazyLock<[Model; 7]> = LazyLock::new(|| {
    ["llama", "gpt-oss", "qwen35", "t5", "bert", "bamboo", "gpt2"].map(|arch| Model::copied(&models::file(arch)))
});
static ADAPTER: LazyLock<Vec<u8>> = LazyLock::new(|| models::with_data(&models::adapter_header()));

pub fn seeds() -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    // Zero is the ordinary choice, so that many of the calls are valid.
    let mut byte = || if rng.bool() { 0 } else { rng.u8(..) };
    (0..28).map(|model| [model].into_iter().chain((0..400).map(|_| byte())).collect()).collect()
}

struct Session {
    context: Context,
    samplers: Samplers,
    batch: *mut llama_batch_ext,
    adapter: *mut llama_adapter_lora,
    state: Vec<u8>,
}

pub fn run(input: &[u8]) -> bool {
    let choices = &mut Choices(input);
    let model = &MODELS[choices.below(MODELS.len())];
    let context = model.context(&params(choices)).or_else(|| model.context(&small_context())).unwrap();
    // SAFETY: every handle is NULL or live, and every buffer is as long as stated.
    unsafe {
        let (samplers, batch) = (Samplers::new(llama_model_get_vocab(model.0)), llama_batch_ext_init(context.0));
        let mut session = Session { context, samplers, batch, adapter: null_mut(), state: Vec::new() };
        for _ in 0..MAX_CALLS {
            if choices.0.is_empty() {
                break;
            }
            session.call(choices);
            host::take_errors();
        }
        assert!(session.context.restart(), "the context no longer decodes");
        llama_adapter_lora_free(session.adapter);
        llama_batch_ext_free(session.batch);
    }
    true
}

fn params(choices: &mut Choices<'_>) -> llama_context_params {
    let types = [GGML_TYPE_F16, GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_BF16, GGML_TYPE_F16, GGML_TYPE_Q8_0];
    let mut params = llama_context_params {
        n_ctx: choices.pick(&[256, 0, 1, 7, 300, 1000]),
        n_batch: choices.pick(&[128, 128, 0, 1, 5, u32::MAX]),
        n_ubatch: choices.pick(&[8, 0, 1, 3, 64, u32::MAX]),
        n_seq_max: choices.pick(&[3, 1, 0, 2, 9]),
        kv_unified: choices.flag(),
        embeddings: choices.below(4) == 1,
        pooling_type: choices.below(6) as i32 - 1,
        attention_type: choices.pick(&[-1, -1, 0, 1]),
        type_k: choices.pick(&types),
        type_v: choices.pick(&types),
        ..small_context()
    };
    if choices.below(4) == 1 {
        (params.rope_scaling_type, params.yarn_orig_ctx) = (choices.integer(4), choices.integer(99) as u32);
        [params.rope_freq_base, params.rope_freq_scale, params.yarn_ext_factor, params.yarn_beta_fast] =
            [(); 4].map(|()| choices.float());
    }
    params
}

unsafe extern "C" fn abort_now(_: *mut std::ffi::c_void) -> bool {
    true
}

impl Session {
    unsafe fn call(&mut self, c: &mut Choices<'_>) {
        let ctx = self.context.0;
        // SAFETY: as in `run`.
        unsafe {
            let memory = llama_get_memory(ctx);
            match c.below(32) {
                0..=4 => self.decode(c),
                5 => _ = llama_memory_seq_rm(memory, c.integer(3), c.integer(24), c.integer(24).wrapping_sub(4)),
                6 => llama_memory_seq_cp(memory, c.integer(3), c.integer(3), c.integer(8), c.integer(24)),
                7 => llama_memory_seq_cp(memory, c.integer(3), c.integer(3), -1, -1),
                8 => llama_memory_seq_keep(memory, c.integer(3)),
                9 => llama_memory_seq_add(memory, c.integer(3), c.integer(8), -1, c.integer(24).wrapping_sub(8)),
                10 => llama_memory_seq_div(memory, c.integer(3), c.integer(8), c.integer(24), c.integer(4)),
                11 => llama_memory_clear(memory, c.flag()),
                12 => self.save(c),
                13 => {
                    let Self { state, .. } = self;
                    llama_state_seq_set_data_ext(ctx, state.as_ptr(), state.len(), c.integer(3), c.below(2) as u32);
                }
                14 => _ = llama_state_set_data(ctx, self.state.as_ptr(), self.state.len()),
                15 => llama_set_embeddings(ctx, c.flag()),
                16 => llama_set_causal_attn(ctx, c.flag()),
                17 => self.read_outputs(c),
                18 => self.adapt(c),
                19 => {
                    llama_set_abort_callback(ctx, Some(abort_now), null_mut());
                    self.decode(c);
                    llama_set_abort_callback(ctx, None, null_mut());
                }
                20..=23 => self.build_batch(c),
                _ => self.samplers.call(c, ctx),
            }
        }
    }

    /// Starts from a valid run of tokens, and then spoils or shares some of them.
    unsafe fn decode(&self, c: &mut Choices<'_>) {
        let (count, seq, ctx) = (c.pick(&[3, 1, 2, 9, 20, 120, 0]), c.integer(3), self.context.0);
        // SAFETY: as in `run`.
        let start = unsafe { llama_memory_seq_pos_max(llama_get_memory(ctx), seq) }.saturating_add(1);
        let mut positions: Vec<_> = (0..count as i32).map(|index| start.saturating_add(index)).collect();
        let (mut tokens, mut outputs) = (vec![5; count], vec![c.flag().into(); count]);
        let (mut seqs, mut seq_counts) =
            (vec![[seq, c.integer(3)]; count], vec![1 + i32::from(c.below(4) == 1); count]);
        for _ in 0..c.pick(&[0, 0, 1, 2]).min(count) {
            let index = c.below(count);
            match c.below(6) {
                0 => outputs[index] = 1,
                1 => tokens[index] = c.integer(200),
                2 => positions[index] = c.integer(24),
                3 => seq_counts[index] = c.integer(3).min(2),
                4 => seqs[index..].fill([c.integer(3), seq]),
                _ => positions.fill(c.integer(24)),
            }
        }
        positions = positions.repeat(AXES);
        let (mut lists, mut rows): (Vec<_>, _) =
            (seqs.iter_mut().map(|list| list.as_mut_ptr()).collect(), vec![c.float(); count * WIDTH]);
        fn optional<T>(c: &mut Choices<'_>, values: &mut [T]) -> *mut T {
            if c.below(8) == 1 { null_mut() } else { values.as_mut_ptr() }
        }
        let batch = llama_batch {
            n_tokens: count as i32,
            token: optional(c, &mut tokens),
            embd: optional(c, &mut rows),
            pos: optional(c, &mut positions),
            n_seq_id: optional(c, &mut seq_counts),
            seq_id: optional(c, &mut lists),
            logits: optional(c, &mut outputs),
        };
        let pass = if c.below(4) == 1 { llama_encode } else { llama_decode };
        // SAFETY: as in `run`.
        attempt(|| unsafe { pass(ctx, batch) } >= 0);
    }

    unsafe fn save(&mut self, c: &mut Choices<'_>) {
        let (ctx, seq, flags) = (self.context.0, c.integer(4).wrapping_sub(1), c.below(2) as u32);
        // SAFETY: as in `run`.
        unsafe {
            let size = llama_state_seq_get_size_ext(ctx, seq, flags);
            self.state.resize(size, 0);
            assert_eq!(llama_state_seq_get_data_ext(ctx, self.state.as_mut_ptr(), size, seq, flags), size);
        }
    }

    unsafe fn read_outputs(&self, c: &mut Choices<'_>) {
        let (ctx, index) = (self.context.0, c.integer(6).wrapping_sub(2));
        // SAFETY: as in `run`; an output that is not NULL has at least one value.
        unsafe {
            let single =
                [llama_get_logits_ith, llama_get_embeddings_ith, llama_get_embeddings_seq].map(|get| get(ctx, index));
            for output in single.into_iter().chain([llama_get_logits(ctx), llama_get_embeddings(ctx)]) {
                std::hint::black_box(output.as_ref().copied());
            }
        }
    }

    unsafe fn adapt(&mut self, c: &mut Choices<'_>) {
        let ctx = self.context.0;
        // SAFETY: as in `run`; a freed adapter's handle is allowed.
        unsafe {
            match c.below(4) {
                0 => {
                    let path = host::c_path(&host::write("lora.gguf", &ADAPTER));
                    llama_adapter_lora_free(self.adapter);
                    self.adapter = llama_adapter_lora_init(llama_get_model(ctx).cast_mut(), path.as_ptr());
                }
                1 => llama_adapter_lora_free(self.adapter),
                2 => {
                    _ = llama_set_adapters_lora(
                        ctx,
                        [self.adapter; 2].as_mut_ptr(),
                        c.below(3),
                        [c.float(); 2].as_mut_ptr(),
                    )
                }
                _ => {
                    let (vectors, width) = (vec![c.float(); c.below(100)], c.pick(&[WIDTH as i32, 0, 1, -1]));
                    llama_set_adapter_cvec(ctx, vectors.as_ptr(), vectors.len(), width, c.integer(3), c.integer(3));
                }
            }
        }
    }

    unsafe fn build_batch(&self, c: &mut Choices<'_>) {
        let (batch, row) = (self.batch, [0.5; WIDTH]);
        let embedding = |c: &mut Choices<'_>| llama_embd {
            data: row.as_ptr(),
            n_rows: c.pick(&[1, 0]),
            n_embd: c.pick(&[WIDTH, 1]),
        };
        // SAFETY: as in `run`.
        unsafe {
            match c.below(10) {
                0 | 1 => {
                    let index = llama_batch_ext_add_token(batch, c.integer(3), c.integer(200));
                    llama_batch_ext_set_pos(batch, index, [index; AXES].as_ptr());
                }
                2 => _ = llama_batch_ext_add(batch, c.integer(3)),
                3 => _ = llama_batch_ext_add_embd(batch, c.integer(3), embedding(c)),
                4 => _ = llama_batch_ext_add_seq(batch, c.integer(4), c.integer(3)),
                5 => _ = llama_batch_ext_set_embd_token(batch, c.integer(4), embedding(c)),
                6 => _ = llama_batch_ext_set_pos(batch, c.integer(4), [c.integer(24); AXES].as_ptr()),
                7 => _ = llama_batch_ext_set_output_logits(batch, c.integer(4), c.flag()),
                8 => llama_batch_ext_clear(batch),
                _ => _ = attempt(|| llama_process(self.context.0, c.integer(2), batch) >= 0),
            }
        }
    }
}
