/* Logits, sampling, state and object lifetimes. */
#include "smoke.h"

#include <math.h>
#include <pthread.h>

static double relative_error(const float *actual, const float *expected) {
    double difference = 0, norm = 0;
    for (int i = 0; i < N_VOCAB; i++) {
        difference += pow(actual[i] - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    return sqrt(difference / norm);
}

/* The fixtures hold PowerInfer's own logits. The median error must be at most 3e-3. */
static void matches_powerinfer(const char *architecture) {
    size_t size;
    float *expected = (float *)read_file(fixture(architecture, "logits.f32"), &size);
    struct llama_model *model = load_fixture(architecture);
    struct llama_context *context = new_context(model);
    int close = 0;
    for (int i = 0; i < N_TOKENS; i++) {
        CHECK(decode(context, i, 1) == 0);
        close += relative_error(llama_get_logits_ith(context, -1), expected + i * N_VOCAB) <= 3e-3;
    }
    CHECK(close > N_TOKENS / 2);

    struct hearth_work work = hearth_context_work(context);
    CHECK(work.tokens == N_TOKENS && work.neurons_computed > 0 && work.neurons_computed < work.neurons_total);
    CHECK(work.weight_bytes > 0 && work.weight_bytes < N_TOKENS * llama_model_size(model));
    llama_free(context);
    llama_model_free(model);
    free(expected);
}

static void generate(struct llama_context *context, llama_token *generated, int count) {
    struct llama_sampler *sampler = llama_sampler_init_dist(7);
    for (int i = 0; i < count; i++) {
        generated[i] = llama_sampler_sample(sampler, context, -1);
        CHECK(llama_decode(context, llama_batch_get_one(generated + i, 1)) == 0);
    }
    llama_sampler_free(sampler);
}

/* A saved model and a saved session continue as the originals do, though their model is freed first. */
static void saved_files_continue_alike(void) {
    struct llama_model *model = load_fixture("llama");
    struct llama_context *context = new_context(model);
    llama_model_save_to_file(model, scratch("saved.gguf"));
    llama_model_free(model);
    CHECK(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))) == N_VOCAB);

    llama_token original[8], resumed[8], history[16];
    CHECK(decode(context, 0, 16) == 0 && llama_state_save_file(context, scratch("session"), tokens, 16));
    CHECK(decode(context, 16, 1) == 0);
    generate(context, original, 8);
    llama_free(context);

    model = llama_model_load_from_file(scratch("saved.gguf"), llama_model_default_params());
    context = new_context(model);
    llama_model_free(model);
    size_t count = 0;
    REFUSED(!llama_state_load_file(context, scratch("session"), history, 15, &count), "15");
    CHECK(llama_state_load_file(context, scratch("session"), history, 16, &count));
    CHECK(count == 16 && memcmp(history, tokens, sizeof history) == 0);
    CHECK(decode(context, 16, 1) == 0);
    generate(context, resumed, 8);
    CHECK(memcmp(original, resumed, sizeof original) == 0);
    llama_free(context);
}

static void *decode_all(void *context) {
    for (int i = 0; i < N_TOKENS; i++) CHECK(decode(context, i, 1) == 0);
    return NULL;
}

static void two_threads_take_turns_on_one_context(void) {
    struct llama_model *model = load_fixture("llama");
    struct llama_context *context = new_context(model);
    pthread_attr_t small_stack;
    pthread_t other;
    CHECK(pthread_attr_init(&small_stack) == 0 && pthread_attr_setstacksize(&small_stack, 256 << 10) == 0);
    CHECK(pthread_create(&other, &small_stack, decode_all, context) == 0);
    decode_all(context);
    CHECK(pthread_join(other, NULL) == 0);
    CHECK(llama_memory_seq_pos_max(llama_get_memory(context), 0) == 2 * N_TOKENS - 1);
    llama_free(context);
    llama_model_free(model);
}

static void loads_with(struct llama_model_params params) {
    forget_warnings();
    struct llama_model *model = llama_model_load_from_file(fixture("llama", "powerinfer.gguf"), params);
    CHECK(model);
    struct llama_context *context = new_context(model);
    CHECK(decode(context, 0, 2) == 0);
    llama_free(context);
    llama_model_free(model);
}

static void weights_can_be_locked(void) {
    struct llama_model_params params = llama_model_default_params();
    params.load_mode = LLAMA_LOAD_MODE_MMAP_MLOCK;
    CHECK(llama_supports_mlock());
    loads_with(params);
#ifdef _WIN32
    /* Elsewhere the user's limit on locked memory decides. */
    CHECK(!a_warning_names("cannot lock"));
#endif
}

static void an_override_of_the_wrong_type_gives_a_warning(void) {
    struct llama_model_params params = llama_model_default_params();
    struct llama_model_kv_override overrides[2] = {
        {.tag = LLAMA_KV_OVERRIDE_TYPE_STR, .key = "llama.block_count", .val_str = "two"}};
    params.kv_overrides = overrides;
    loads_with(params);
    CHECK(a_warning_names("llama.block_count"));
}

void test_inference(void) {
    const char *architectures[] = {"llama", "bamboo", "falcon", "opt"};
    for (int i = 0; i < 4; i++) matches_powerinfer(architectures[i]);
    weights_can_be_locked();
    an_override_of_the_wrong_type_gives_a_warning();
    saved_files_continue_alike();
    two_threads_take_turns_on_one_context();
}
