/* Prints what should be the same on upstream and on Hearth, in any version. Usage: any_version MODEL GGML-FOLDER */
#include "llama.h"

#include <dlfcn.h>
#include <string.h>

static bool count_progress(float share, void *calls) {
    (void)share;
    return ++*(int *)calls;
}

static bool abort_if(void *flag) { return *(bool *)flag; }

static struct llama_sampler *penalised_greedy(const struct llama_vocab *vocab) {
    struct llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
#ifdef OLD_SAMPLER_ARGUMENTS
    llama_sampler_chain_add(chain, llama_sampler_init_penalties(64, 1.5f, 0, 0));
    llama_sampler_chain_add(chain, llama_sampler_init_dry(vocab, 512, 5, 2, 1, 64, NULL, 0));
#else
    llama_sampler_chain_add(chain, llama_sampler_init_penalties(llama_vocab_n_tokens(vocab), 64, 1.5f, 0, 0));
    llama_sampler_chain_add(chain, llama_sampler_init_dry(vocab, 5, 2, 1, 64, NULL, 0));
#endif
    llama_sampler_chain_add(chain, llama_sampler_init_greedy());
    return chain;
}

/* Lists of one candidate and of several take turns, since the versions differ in what the first kind costs. */
static void print_draws(void) {
    struct llama_sampler *dist = llama_sampler_init_dist(7), *sigma = llama_sampler_init_top_n_sigma(9);
    for (int round = 0; round < 24; round++) {
        llama_token_data data[] = {{0, 0.1f, 0}, {1, 0.4f, 0}, {2, 0.2f, 0}, {3, 0.3f, 0}};
        llama_token_data_array list = {data, round % 2 ? 4 : 1, -1, false};
        llama_sampler_apply(sigma, &list);
        llama_sampler_apply(dist, &list);
        printf("%d", list.data[list.selected].id);
    }
    puts("");
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    /* Only some builds keep their backends in plug-ins, and Hearth needs none. */
    void (*load_backends)(const char *) = dlsym(dlopen(NULL, RTLD_NOW), "ggml_backend_load_all_from_path");
    if (load_backends) load_backends(argv[2]);
    llama_backend_init();
    print_draws();

    int progress = 0;
    struct llama_model_params loading = llama_model_default_params();
    loading.progress_callback = count_progress;
    loading.progress_callback_user_data = &progress;
    struct llama_model_kv_override overrides[2] = {
        {.tag = LLAMA_KV_OVERRIDE_TYPE_INT, .key = "llama.context_length", .val_i64 = 1234}};
    loading.kv_overrides = overrides;
    struct llama_model *model = llama_model_load_from_splits((const char **)&argv[1], 1, loading);
    if (!model) return 1;
    printf("progress %d, trained %d\n", progress > 0, llama_model_n_ctx_train(model));

    bool aborts = false;
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 1024, params.n_batch = 96, params.n_ubatch = 48, params.n_seq_max = 2, params.kv_unified = true;
    params.n_threads = 1, params.n_threads_batch = 2, params.no_perf = false;
    params.abort_callback = abort_if, params.abort_callback_data = &aborts;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) return 1;
    printf("%u %u %u %u %u, threads %d %d\n", llama_n_ctx(context), llama_n_ctx_seq(context), llama_n_batch(context),
           llama_n_ubatch(context), llama_n_seq_max(context), llama_n_threads(context), llama_n_threads_batch(context));

    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    const char *prompt = "The capital of France is";
    llama_token tokens[16];
    int count = llama_tokenize(vocab, prompt, strlen(prompt), tokens, 16, true, false);
    struct llama_sampler *sampler = penalised_greedy(vocab);
    for (int step = 0; step < 12; step++, count = 1) {
        if (llama_decode(context, llama_batch_get_one(tokens, count))) return 1;
        tokens[0] = llama_sampler_sample(sampler, context, -1);
        char piece[64];
        printf("%.*s", llama_token_to_piece(vocab, tokens[0], piece, sizeof piece, 0, false), piece);
    }
    /* The formats differ, so only the order of size can be compared: either the cache is in it, or it is not. */
    size_t checkpoint = llama_state_seq_get_size_ext(context, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    printf("\ncheckpoint: %s", checkpoint == 0 ? "failed" : checkpoint < 1024 ? "small" : "whole");
    struct llama_perf_context_data perf = llama_perf_context(context);
    aborts = true;
    printf("\n%d + %d tokens; aborted: %d\n", perf.n_p_eval, perf.n_eval,
           llama_decode(context, llama_batch_get_one(tokens, 1)));

    llama_model_quantize_params quantizing = llama_model_quantize_default_params();
    quantizing.dry_run = true;
    printf("quantized: %u\n", llama_model_quantize(argv[1], "unwritten.gguf", &quantizing));
    llama_free(context);
    llama_model_free(model);
}
