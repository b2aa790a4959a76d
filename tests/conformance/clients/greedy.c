/* Linked into upstream's simple-chat with --wrap, in place of its sampler with a random seed.
 * The bias on SmolLM2's end of turn keeps each answer to one sentence. */
#include "llama.h"

struct llama_sampler *__wrap_llama_sampler_init_min_p(float p, size_t min_keep) {
    (void)p, (void)min_keep;
    return llama_sampler_init_logit_bias(49152, 1, &(llama_logit_bias){.token = 2, .bias = 4});
}

struct llama_sampler *__wrap_llama_sampler_init_dist(uint32_t seed) {
    (void)seed;
    return llama_sampler_init_greedy();
}
