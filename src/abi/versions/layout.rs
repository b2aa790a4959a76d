//! The structs that differ between versions: where each field lies, and its default.

use crate::Version;

use Type::*;

/// `llama_model_params`, `llama_context_params`, `llama_model_quantize_params` or `llama_perf_context_data`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Struct {
    Model,
    Context,
    Quantize,
    Perf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Bool,
    /// An integer or an enum of 32 bits.
    Int,
    Float,
    Double,
    /// A pointer or a `size_t`.
    Word,
}

/// Every field that any version has, in order, with the default that it had at first.
type Members = &'static [(&'static str, Type, i64)];

#[rustfmt::skip]
const MODEL: Members = &[
    ("devices", Word, 0), ("tensor_buft_overrides", Word, 0), ("n_gpu_layers", Int, -1), ("split_mode", Int, 1),
    ("load_mode", Int, 1), ("lazy_mode", Int, 1), ("main_gpu", Int, 0), ("tensor_split", Word, 0),
    ("progress_callback", Word, 0), ("progress_callback_user_data", Word, 0), ("kv_overrides", Word, 0),
    ("vocab_only", Bool, 0), ("use_mmap", Bool, 1), ("use_direct_io", Bool, 0), ("use_mlock", Bool, 0),
    ("check_tensors", Bool, 0), ("use_extra_bufts", Bool, 1), ("no_host", Bool, 0), ("no_alloc", Bool, 0),
    ("load_mtp", Bool, 0),
];

#[rustfmt::skip]
const CONTEXT: Members = &[
    ("n_ctx", Int, 512), ("n_batch", Int, 2048), ("n_ubatch", Int, 512), ("n_seq_max", Int, 1), ("n_rs_seq", Int, 0),
    ("n_outputs_max", Int, 0), ("n_outputs_max_per_seq", Int, 1), ("n_threads", Int, 4), ("n_threads_batch", Int, 4),
    ("ctx_type", Int, 0), ("rope_scaling_type", Int, -1), ("pooling_type", Int, -1), ("attention_type", Int, -1),
    ("flash_attn_type", Int, -1), ("rope_freq_base", Float, 0), ("rope_freq_scale", Float, 0),
    ("yarn_ext_factor", Float, -1), ("yarn_attn_factor", Float, -1), ("yarn_beta_fast", Float, -1),
    ("yarn_beta_slow", Float, -1), ("yarn_orig_ctx", Int, 0), ("defrag_thold", Float, -1), ("cb_eval", Word, 0),
    ("cb_eval_user_data", Word, 0), ("type_k", Int, 1), ("type_v", Int, 1), ("moe_cache_size", Word, 0),
    ("moe_cache_cpu_share", Float, 0), ("abort_callback", Word, 0), ("abort_callback_data", Word, 0),
    ("embeddings", Bool, 0), ("offload_kqv", Bool, 1), ("no_perf", Bool, 1), ("op_offload", Bool, 1),
    ("swa_full", Bool, 1), ("kv_unified", Bool, 0), ("samplers", Word, 0), ("n_samplers", Word, 0),
    ("ctx_other", Word, 0),
];

#[rustfmt::skip]
const QUANTIZE: Members = &[
    ("nthread", Int, 0), ("ftype", Int, 7), ("output_tensor_type", Int, 42), ("token_embedding_type", Int, 42),
    ("allow_requantize", Bool, 0), ("quantize_output_tensor", Bool, 1), ("only_copy", Bool, 0), ("pure", Bool, 0),
    ("keep_split", Bool, 0), ("dry_run", Bool, 0), ("imatrix", Word, 0), ("kv_overrides", Word, 0),
    ("tt_overrides", Word, 0), ("prune_layers", Word, 0), ("max_buf_size", Word, 8 << 30),
];

#[rustfmt::skip]
const PERF: Members = &[
    ("t_start_ms", Double, 0), ("t_load_ms", Double, 0), ("t_p_eval_ms", Double, 0), ("t_eval_ms", Double, 0),
    ("n_p_eval", Int, 0), ("n_eval", Int, 0), ("n_reused", Int, 0), ("n_reallocs_same", Int, 0),
    ("n_reallocs_diff", Int, 0),
];

impl Struct {
    pub const ALL: [Self; 4] = [Self::Model, Self::Context, Self::Quantize, Self::Perf];

    /// As in `llama.h`.
    pub fn name(self) -> &'static str {
        ["llama_model_params", "llama_context_params", "llama_model_quantize_params", "llama_perf_context_data"]
            [self as usize]
    }

    const fn members(self) -> Members {
        [MODEL, CONTEXT, QUANTIZE, PERF][self as usize]
    }
}

impl Type {
    /// This is also the alignment.
    const fn size(self) -> usize {
        match self {
            Bool => 1,
            Int | Float => 4,
            Double => 8,
            Word => size_of::<usize>(),
        }
    }

    fn bytes(self, value: i64) -> Vec<u8> {
        match self {
            Bool => vec![value as u8],
            Int => (value as i32).to_ne_bytes().into(),
            Float => (value as f32).to_ne_bytes().into(),
            Double => (value as f64).to_ne_bytes().into(),
            Word => (value as usize).to_ne_bytes().into(),
        }
    }
}

/// A field in one version's struct.
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    /// As it lies in memory.
    pub default: Vec<u8>,
    kind: Type,
}

impl Field {
    /// This field's part of a whole struct.
    pub fn of<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.offset..][..self.default.len()]
    }

    fn write(&self, bytes: &mut [u8], value: &[u8]) {
        bytes[self.offset..][..value.len()].copy_from_slice(value);
    }
}

impl Version {
    /// The struct's size in bytes.
    pub const fn size(self, of: Struct) -> usize {
        let (mut members, mut end) = (of.members(), 0usize);
        while let [(name, kind, _), rest @ ..] = members {
            if self.has_field(name) {
                end = end.next_multiple_of(kind.size()) + kind.size();
            }
            members = rest;
        }
        end.next_multiple_of(size_of::<usize>())
    }

    pub fn fields(self, of: Struct) -> Vec<Field> {
        let mut end = 0usize;
        let field = |&(name, kind, first): &(&'static str, Type, i64)| {
            let offset = end.next_multiple_of(kind.size());
            end = offset + kind.size();
            Field { name, offset, default: kind.bytes(self.default_of(name, first)), kind }
        };
        of.members().iter().filter(|(name, ..)| self.has_field(name)).map(field).collect()
    }

    pub fn field(self, of: Struct, name: &str) -> Option<Field> {
        self.fields(of).into_iter().find(|field| field.name == name)
    }

    /// The struct with every field at its default, and zeroes between them.
    pub fn defaults(self, of: Struct) -> Vec<u8> {
        let mut bytes = vec![0; self.size(of)];
        self.fields(of).iter().for_each(|field| field.write(&mut bytes, &field.default));
        bytes
    }

    /// This version's struct as `target` lays it out. A field that only `target` has gets its default.
    pub fn convert(self, of: Struct, bytes: &[u8], target: Self) -> Vec<u8> {
        let (own, mut converted) = (self.fields(of), target.defaults(of));
        for field in target.fields(of) {
            match own.iter().find(|it| it.name == field.name).map(|it| it.of(bytes)) {
                // Go and C# may write any byte for true.
                Some(value) if field.kind == Bool => field.write(&mut converted, &[u8::from(value != [0])]),
                Some(value) => field.write(&mut converted, value),
                None => {}
            }
        }
        converted
    }
}
