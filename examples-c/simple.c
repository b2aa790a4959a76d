/* Streams a model's answer to one prompt.
 *
 *     cc simple.c $(pkg-config --cflags --libs llama) -o simple
 *     ./simple MODEL.gguf "Why is the sky blue?" [MAX_TOKENS]
 */
#include <llama.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "cannot %s\n", what);
        exit(1);
    }
}

static void log_problems(enum ggml_log_level level, const char *text, void *user_data) {
    (void)user_data;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

/* The prompt as a user's turn in the model's chat format, or as it is for a base model. */
static const char *as_chat(const struct llama_model *model, const char *prompt) {
    static char text[1 << 16];
    const char *format = llama_model_chat_template(model, NULL);
    if (!format) return prompt;
    llama_chat_message turn = {"user", prompt};
    int32_t length = llama_chat_apply_template(format, &turn, 1, true, text, sizeof text);
    require(length >= 0 && length < (int32_t)sizeof text, "apply the chat template");
    text[length] = '\0';
    return text;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL.gguf PROMPT [MAX_TOKENS]\n", argv[0]);
        return 2;
    }
    int max_tokens = argc > 3 ? atoi(argv[3]) : 128;

    llama_log_set(log_problems, NULL);
    llama_backend_init();
    fprintf(stderr, "%s\n", llama_print_system_info());

    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "load the model");
    const struct llama_vocab *vocab = llama_model_get_vocab(model);

    /* Given no room, llama_tokenize returns minus the room it needs. */
    const char *text = as_chat(model, argv[2]);
    int32_t n_prompt = -llama_tokenize(vocab, text, strlen(text), NULL, 0, true, true);
    require(n_prompt > 0, "tokenize the prompt");
    llama_token *prompt = calloc(n_prompt, sizeof *prompt);
    require(prompt, "allocate the prompt");
    llama_tokenize(vocab, text, strlen(text), prompt, n_prompt, true, true);

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = n_prompt + max_tokens;
    params.n_batch = n_prompt;
    params.n_threads = params.n_threads_batch = 0; /* as many as this process may use */
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "create a context");
    struct llama_sampler *sampler = llama_sampler_init_greedy();

    require(llama_decode(context, llama_batch_get_one(prompt, n_prompt)) == 0, "read the prompt");
    int64_t start = llama_time_us();
    int generated = 0;
    for (; generated < max_tokens; generated++) {
        llama_token token = llama_sampler_sample(sampler, context, -1);
        if (llama_vocab_is_eog(vocab, token)) break;

        char piece[256];
        int32_t length = llama_token_to_piece(vocab, token, piece, sizeof piece, 0, false);
        require(length >= 0, "spell a token");
        fwrite(piece, 1, length, stdout);
        fflush(stdout);
        require(llama_decode(context, llama_batch_get_one(&token, 1)) == 0, "decode a token");
    }
    double seconds = (llama_time_us() - start) / 1e6;
    puts("");
    fflush(stdout);
    fprintf(stderr, "\n%d tokens, %.1f tokens/s\n", generated, generated / seconds);

    llama_sampler_free(sampler);
    llama_free(context);
    llama_model_free(model);
    free(prompt);
    return 0;
}
