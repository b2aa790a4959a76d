/* A conversation: each line of stdin is a turn, and earlier turns stay in the KV cache.
 *
 *     ./chat MODEL.gguf [MAX_TOKENS_PER_ANSWER]
 */
#include "example.h"

#include <ctype.h>

enum { MAX_TURNS = 64, MAX_TURN_BYTES = 8192 };

static char texts[MAX_TURNS][MAX_TURN_BYTES];
static llama_chat_message turns[MAX_TURNS];
static char transcript[MAX_TURNS * MAX_TURN_BYTES];

/* Formats the first `count` turns into `transcript`, ready for an answer. Returns the length. */
static size_t format_turns(const struct llama_model *model, int count) {
    const char *format = llama_model_chat_template(model, NULL);
    int32_t capacity = sizeof transcript;
    int32_t length = llama_chat_apply_template(format, turns, count, true, transcript, capacity);
    require(length >= 0 && length < capacity, "apply the chat template");
    transcript[length] = '\0';
    return length;
}

/* Some templates trim a turn. Doing so first means that every template repeats it as it is. */
static void trim(char *text) {
    size_t start = 0, end = strlen(text);
    while (start < end && isspace((unsigned char)text[start])) start++;
    while (start < end && isspace((unsigned char)text[end - 1])) end--;
    memmove(text, text + start, end - start);
    text[end - start] = '\0';
}

int main(int argc, char **argv) {
    require(argc >= 2, "start. Usage: chat MODEL.gguf [MAX_TOKENS_PER_ANSWER]");
    int max_answer = argc > 2 ? atoi(argv[2]) : 256;
    struct llama_model *model = load_model(argv[1]);
    const struct llama_vocab *vocab = llama_model_get_vocab(model);

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 4096;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "create a context");
    struct llama_batch_ext *batch = llama_batch_ext_init(context);

    struct llama_sampler *sampler = llama_sampler_chain_init(llama_sampler_chain_default_params());
    int32_t n_vocab = llama_vocab_n_tokens(vocab);
    llama_sampler_chain_add(sampler, llama_sampler_init_penalties(n_vocab, 64, 1.1f, 0, 0));
    llama_sampler_chain_add(sampler, llama_sampler_init_greedy());

    llama_pos pos = 0;
    size_t cached = 0; /* bytes of the transcript that the model has already seen */
    for (int n = 0; n + 2 <= MAX_TURNS; n += 2) {
        char *question = texts[n], *answer = texts[n + 1];
        fputs("> ", stderr);
        if (!fgets(question, MAX_TURN_BYTES, stdin)) break;
        question[strcspn(question, "\n")] = '\0';
        turns[n] = (llama_chat_message){"user", question};
        turns[n + 1] = (llama_chat_message){"assistant", answer};

        size_t length = format_turns(model, n + 1);
        add_text(batch, vocab, 0, &pos, transcript + cached, false);
        decode(context, batch);
        for (int i = 0; i < max_answer; i++) {
            llama_token token = llama_sampler_sample(sampler, context, -1);
            if (llama_vocab_is_eog(vocab, token)) break;
            fputs(append_piece(vocab, token, answer, MAX_TURN_BYTES), stdout);
            fflush(stdout);
            add_token(batch, 0, pos++, token, true);
            decode(context, batch);
        }
        puts("");
        trim(answer);
        cached = length + strlen(answer);
    }

    llama_sampler_free(sampler);
    llama_batch_ext_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
