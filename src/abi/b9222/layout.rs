//! The sizes and offsets of this version's own structs on 64-bit systems. They are checked against the structs while
//! compiling, and against upstream's header by `make conformance`.

use crate::params::{llama_context_params, llama_model_params, llama_model_quantize_params, llama_perf_context_data};

macro_rules! layouts {
    ($($name:ident = $size:literal { $($field:ident: $offset:literal),+ })+) => {
        const _: () = {$(
            assert!(size_of::<$name>() == $size);
            $(assert!(std::mem::offset_of!($name, $field) == $offset);)+
        )+};
    };
}

layouts! {
    llama_model_params = 72 {
        devices: 0, tensor_buft_overrides: 8, n_gpu_layers: 16, split_mode: 20, main_gpu: 24, tensor_split: 32,
        progress_callback: 40, progress_callback_user_data: 48, kv_overrides: 56, vocab_only: 64, use_mmap: 65,
        use_direct_io: 66, use_mlock: 67, check_tensors: 68, use_extra_bufts: 69, no_host: 70, no_alloc: 71
    }
    llama_context_params = 144 {
        n_ctx: 0, n_batch: 4, n_ubatch: 8, n_seq_max: 12, n_rs_seq: 16, n_threads: 20, n_threads_batch: 24,
        ctx_type: 28, rope_scaling_type: 32, pooling_type: 36, attention_type: 40, flash_attn_type: 44,
        rope_freq_base: 48, rope_freq_scale: 52, yarn_ext_factor: 56, yarn_attn_factor: 60, yarn_beta_fast: 64,
        yarn_beta_slow: 68, yarn_orig_ctx: 72, defrag_thold: 76, cb_eval: 80, cb_eval_user_data: 88, type_k: 96,
        type_v: 100, abort_callback: 104, abort_callback_data: 112, embeddings: 120, offload_kqv: 121,
        no_perf: 122, op_offload: 123, swa_full: 124, kv_unified: 125, samplers: 128, n_samplers: 136
    }
    llama_model_quantize_params = 56 {
        nthread: 0, ftype: 4, output_tensor_type: 8, token_embedding_type: 12, allow_requantize: 16,
        quantize_output_tensor: 17, only_copy: 18, pure: 19, keep_split: 20, dry_run: 21, imatrix: 24,
        kv_overrides: 32, tt_overrides: 40, prune_layers: 48
    }
    llama_perf_context_data = 48 {
        t_start_ms: 0, t_load_ms: 8, t_p_eval_ms: 16, t_eval_ms: 24, n_p_eval: 32, n_eval: 36, n_reused: 40
    }
}
