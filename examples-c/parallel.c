/* Continues several prompts at once. Each step decodes one token of every unfinished sequence in
 * one batch, so the weights are read once for all of them.
 *
 *     ./parallel MODEL.gguf MAX_TOKENS PROMPT...
 */
#include "example.h"

enum { MAX_SEQUENCES = 16 };

static struct {
    llama_pos pos;
    int32_t output; /* its index in the last batch, or -1 once it has finished */
    char text[8192];
} sequences[MAX_SEQUENCES];

int main(int argc, char **argv) {
    int count = argc - 3;
    require(count >= 1 && count <= MAX_SEQUENCES,
            "start. Usage: parallel MODEL.gguf MAX_TOKENS PROMPT...");
    char **prompts = argv + 3;
    struct llama_model *model = load_model(argv[1]);
    const struct llama_vocab *vocab = llama_model_get_vocab(model);

    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = count;
    params.n_ctx = 512 * count;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "create a context");
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    struct llama_sampler *sampler = llama_sampler_init_greedy();

    for (int s = 0; s < count; s++)
        sequences[s].output = add_text(batch, vocab, s, &sequences[s].pos, prompts[s], false);

    for (int steps = atoi(argv[2]), running = count; steps > 0 && running > 0; steps--) {
        decode(context, batch);
        for (int s = 0; s < count; s++) {
            if (sequences[s].output < 0) continue;
            llama_token token = llama_sampler_sample(sampler, context, sequences[s].output);
            if (llama_vocab_is_eog(vocab, token)) {
                sequences[s].output = -1;
                running--;
                continue;
            }
            append_piece(vocab, token, sequences[s].text, sizeof sequences[s].text);
            sequences[s].output = add_token(batch, s, sequences[s].pos++, token, true);
        }
    }
    for (int s = 0; s < count; s++) printf("%d: %s%s\n", s, prompts[s], sequences[s].text);

    llama_sampler_free(sampler);
    llama_batch_ext_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
