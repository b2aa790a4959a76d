//! The sampler calls of the `calls` target.

use std::ptr::null_mut;

use hearth_capi::context::llama_context;
use hearth_capi::sampler::chain::*;
use hearth_capi::sampler::constructors::*;
use hearth_capi::sampler::dispatch::*;
use hearth_capi::sampler::sample::llama_sampler_sample;
use hearth_capi::sampler::types::*;
use hearth_capi::sampler::{construct, copy_sampler};
use hearth_capi::vocab::llama_vocab;
use hearth_text::sampler::{self, DrySettings};

use crate::choices::Choices;

/// Samplers that no chain owns.
pub struct Samplers {
    vocab: *const llama_vocab,
    slots: [*mut llama_sampler; 3],
    /// Cloning a chain into itself doubles it, so only a few clones are made.
    clones_left: usize,
}

impl Samplers {
    pub fn new(vocab: *const llama_vocab) -> Self {
        let chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
        Self { vocab, slots: [chain, llama_sampler_init_greedy(), null_mut()], clones_left: 6 }
    }

    /// The vocabulary and `ctx` must be live.
    pub unsafe fn call(&mut self, c: &mut Choices<'_>, ctx: *mut llama_context) {
        let (slot, other) = (c.below(3), c.below(3));
        let (this, that) = (self.slots[slot], self.slots[other]);
        // SAFETY: a slot holds NULL or a live sampler, and is emptied when a chain takes it.
        unsafe {
            match c.below(12) {
                0 | 1 => self.replace(other, self.make(c)),
                2 => {
                    let before = llama_sampler_chain_n(this);
                    llama_sampler_chain_add(this, that);
                    if llama_sampler_chain_n(this) > before {
                        self.slots[other] = null_mut();
                    }
                }
                3 => self.replace(other, llama_sampler_chain_remove(this, c.integer(3))),
                4 if self.clones_left > 0 => {
                    self.clones_left -= 1;
                    self.replace(other, llama_sampler_clone(this));
                }
                5 => copy_sampler(this, that),
                6 => llama_sampler_reset(this),
                7 => (0..c.below(6)).for_each(|_| llama_sampler_accept(this, c.integer(4).wrapping_add(260))),
                8 | 9 => apply(this, c),
                _ => _ = llama_sampler_sample(this, ctx, c.integer(3).wrapping_sub(1)),
            }
        }
    }

    fn replace(&mut self, slot: usize, sampler: *mut llama_sampler) {
        // SAFETY: the slot's sampler is ours.
        unsafe { llama_sampler_free(std::mem::replace(&mut self.slots[slot], sampler)) }
    }

    unsafe fn make(&self, c: &mut Choices<'_>) -> *mut llama_sampler {
        let ([x, y, z], [i, j]) = ([(); 3].map(|()| c.float()), [(); 2].map(|()| c.integer(8)));
        // SAFETY: the vocabulary is live, and each list is as long as stated.
        unsafe {
            match c.below(18) {
                0 => llama_sampler_chain_init(llama_sampler_chain_params { no_perf: false }),
                1 => construct("llama_sampler_init_dist", || Ok(sampler::dist(1))),
                2 => llama_sampler_init_top_k(i),
                3 => llama_sampler_init_top_p(x, i as usize),
                4 => llama_sampler_init_min_p(x, i as usize),
                5 => llama_sampler_init_typical(x, i as usize),
                6 => llama_sampler_init_temp(x),
                7 => llama_sampler_init_temp_ext(x, y, z),
                8 => llama_sampler_init_xtc(x, y, i as usize, 1),
                9 => llama_sampler_init_mirostat(i, 1, x, y, j),
                10 => llama_sampler_init_mirostat_v2(1, x, y),
                11 => llama_sampler_init_adaptive_p(x, y, 1),
                12 => llama_sampler_init_logit_bias(j, 1, &llama_logit_bias { token: i, bias: x }),
                13 => llama_sampler_init_infill(self.vocab),
                14 => llama_sampler_init_grammar(self.vocab, c"root ::= [ab]* \"Z\"".as_ptr(), c"root".as_ptr()),
                15 => penalties(i, x, y, z),
                16 => construct("llama_sampler_init_top_n_sigma", || Ok(sampler::top_n_sigma(x))),
                _ => {
                    let settings = DrySettings { multiplier: x, base: y, allowed_length: i, window: j.max(0) as usize };
                    dry(self.vocab, settings, [c"ab".as_ptr(), c"".as_ptr()].as_ptr(), c.below(3))
                }
            }
        }
    }
}

impl Drop for Samplers {
    fn drop(&mut self) {
        (0..self.slots.len()).for_each(|slot| self.replace(slot, null_mut()));
    }
}

/// Applies a sampler to candidates that may be out of range, repeated, not finite, or not sorted as they claim.
unsafe fn apply(sampler: *mut llama_sampler, c: &mut Choices<'_>) {
    let distinct: Vec<_> = (0..1 + c.below(6)).map(|_| (c.integer(200), c.float())).collect();
    let candidate = |(&(id, logit), step): (&(i32, f32), i32)| llama_token_data {
        id: id.wrapping_add(step / 2),
        logit: logit * (step % 7 + 1) as f32,
        p: logit,
    };
    let mut data: Vec<_> = distinct.iter().cycle().zip(0..c.pick(&[4, 0, 1, 2, 40, 300])).map(candidate).collect();
    let (selected, sorted) = (i64::from(c.integer(3)) - 1, c.flag());
    let mut array = llama_token_data_array { data: data.as_mut_ptr(), size: data.len(), selected, sorted };
    // SAFETY: the sampler is NULL or live, and the array is as long as stated.
    unsafe { llama_sampler_apply(sampler, &mut array) };
    assert!(array.size <= data.len());
}
