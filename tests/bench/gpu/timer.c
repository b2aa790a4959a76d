// Times generation through llama.h, and prints tokens per second. The library's log goes to stderr.
//
//     timer MODEL N_GPU_LAYERS THREADS TOKENS

#define _POSIX_C_SOURCE 200809L
#include "llama.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { CELLS = 256, BATCH = 32 };

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "timer: cannot %s\n", what);
        exit(1);
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Every configuration gets the same varied tokens. A random model's own output soon repeats, which would flatter a
// hot set that follows it.
static void generate(struct llama_context *context, int vocabulary, int first, int count) {
    for (int position = first; position < first + count; position++) {
        llama_token token = (position + 1) * 7919 % vocabulary;
        require(llama_decode(context, llama_batch_get_one(&token, 1)) == 0, "decode");
        const float *logits = llama_get_logits_ith(context, -1);
        require(logits != NULL && logits[0] - logits[0] == 0, "get finite logits");
    }
}

int main(int argc, char **argv) {
    require(argc == 5, "run without MODEL N_GPU_LAYERS THREADS TOKENS");
    const int tokens = atoi(argv[4]), warm_up = tokens / 4 + 1;
    require(tokens > 0 && tokens <= CELLS - warm_up, "time that many tokens");
    llama_backend_init();
    require(strstr(llama_print_system_info(), "Hearth") != NULL, "find Hearth's library");

    struct llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = atoi(argv[2]);
    struct llama_model *model = llama_model_load_from_file(argv[1], model_params);
    require(model != NULL, "load the model");
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = CELLS;
    params.n_batch = params.n_ubatch = BATCH;
    params.n_threads = params.n_threads_batch = atoi(argv[3]);
    struct llama_context *context = llama_init_from_model(model, params);
    require(context != NULL, "create a context");

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    generate(context, vocabulary, 0, warm_up);
    const double start = seconds();
    generate(context, vocabulary, warm_up, tokens);
    printf("%.3f\n", tokens / (seconds() - start));

    llama_free(context);
    llama_model_free(model);
    return 0;
}
