//! The structs of the sampling API.

use std::ffi::{c_char, c_void};

use hearth_base::Result;
use hearth_text::sampler::{Candidate, Candidates};

use crate::args;
use crate::ggml::{ggml_backend_buffer_type_t, ggml_cgraph, ggml_context, ggml_tensor};
use crate::types::llama_token;

/// How many distinct sequence breakers a DRY sampler uses.
pub const LLAMA_DRY_MAX_SEQ_BREAKERS: i32 = 64;

/// A token with its logit and its probability.
#[repr(C)]
pub struct llama_token_data {
    pub id: llama_token,
    pub logit: f32,
    pub p: f32,
}

/// The candidates for the next token. A sampler may move `data` forward and lower `size`.
#[repr(C)]
pub struct llama_token_data_array {
    pub data: *mut llama_token_data,
    pub size: usize,
    /// An index into `data`, or -1.
    pub selected: i64,
    /// Whether the logits are in descending order.
    pub sorted: bool,
}

impl llama_token_data_array {
    /// The caller's array, in place.
    pub(super) unsafe fn view<'a>(&self) -> Result<Candidates<'a>> {
        const { assert!(size_of::<llama_token_data>() == size_of::<Candidate>()) };
        // SAFETY: both element types are `repr(C)` with the same fields; the caller vouches for the size.
        let storage = unsafe { args::slice_mut(self.data.cast::<Candidate>(), self.size, "cur_p->data") }?;
        let mut view = Candidates::new(storage);
        view.selected = self.selected.try_into().ok();
        view.sorted = self.sorted;
        Ok(view)
    }

    /// Takes over what a sampler did to a view of this array.
    pub(super) fn update(&mut self, view: &Candidates) {
        self.data = self.data.wrapping_add(view.offset());
        self.size = view.len();
        self.selected = view.selected.map_or(-1, |index| index as i64);
        self.sorted = view.sorted;
    }
}

/// An amount to add to one token's logit.
#[repr(C)]
pub struct llama_logit_bias {
    pub token: llama_token,
    pub bias: f32,
}

/// The settings of a sampler chain.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_sampler_chain_params {
    /// Whether to skip timing.
    pub no_perf: bool,
}

/// The time a chain has spent, and how many tokens it has accepted.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct llama_perf_sampler_data {
    pub t_sample_ms: f64,
    pub n_sample: i32,
}

/// A sampler's own state.
pub type llama_sampler_context_t = *mut c_void;

/// The tensors of backend sampling, which Hearth does not run.
#[repr(C)]
pub struct llama_sampler_data {
    pub logits: *mut ggml_tensor,
    pub probs: *mut ggml_tensor,
    pub sampled: *mut ggml_tensor,
    pub candidates: *mut ggml_tensor,
}

/// The callbacks of a sampler. Only `apply` is required; `clone` and `free` are too if it has state.
/// The `backend_*` ones are never called.
#[repr(C)]
pub struct llama_sampler_i {
    pub name: Option<unsafe extern "C-unwind" fn(smpl: *const llama_sampler) -> *const c_char>,
    pub accept: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler, token: llama_token)>,
    pub apply: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array)>,
    pub reset: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    pub clone: Option<unsafe extern "C-unwind" fn(smpl: *const llama_sampler) -> *mut llama_sampler>,
    pub free: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    pub backend_init: Option<
        unsafe extern "C" fn(
            smpl: *mut llama_sampler,
            buft: ggml_backend_buffer_type_t,
            n_outputs_max_per_seq: u32,
        ) -> bool,
    >,
    pub backend_accept: Option<
        unsafe extern "C" fn(
            smpl: *mut llama_sampler,
            ctx: *mut ggml_context,
            gf: *mut ggml_cgraph,
            selected_token: *mut ggml_tensor,
        ),
    >,
    pub backend_apply: Option<
        unsafe extern "C" fn(
            smpl: *mut llama_sampler,
            ctx: *mut ggml_context,
            gf: *mut ggml_cgraph,
            data: *mut llama_sampler_data,
        ),
    >,
    pub backend_set_input: Option<unsafe extern "C" fn(smpl: *mut llama_sampler)>,
    // Before b10361 the table ends here. So a caller's table is read field by field, never through a reference.
    pub backend_reset: Option<unsafe extern "C" fn(smpl: *mut llama_sampler)>,
    pub copy_state: Option<unsafe extern "C-unwind" fn(src: *const llama_sampler, dst: *mut llama_sampler)>,
}

/// A table to build others from.
pub(super) const NO_CALLBACKS: llama_sampler_i = llama_sampler_i {
    name: None,
    accept: None,
    apply: None,
    reset: None,
    clone: None,
    free: None,
    backend_init: None,
    backend_accept: None,
    backend_apply: None,
    backend_set_input: None,
    backend_reset: None,
    copy_state: None,
};

/// A sampler: its callbacks and its state.
#[repr(C)]
pub struct llama_sampler {
    pub iface: *mut llama_sampler_i,
    pub ctx: llama_sampler_context_t,
}
