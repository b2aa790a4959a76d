/* Linked into upstream's simple-chat with --wrap, in place of its sampler with a random seed. */
#include "llama.h"

struct llama_sampler *__wrap_llama_sampler_init_dist(uint32_t seed) {
    (void)seed;
    return llama_sampler_init_greedy();
}
