/* Embeds several texts in one batch and prints each one's cosine similarity to the first.
 *
 *     ./embeddings MODEL.gguf TEXT TEXT...
 */
#include "example.h"

#include <math.h>

static double dot(const float *a, const float *b, int32_t length) {
    double sum = 0;
    for (int32_t i = 0; i < length; i++) sum += (double)a[i] * b[i];
    return sum;
}

int main(int argc, char **argv) {
    int count = argc - 2;
    require(count >= 2, "start. Usage: embeddings MODEL.gguf TEXT TEXT...");
    char **texts = argv + 2;
    struct llama_model *model = load_model(argv[1]);

    struct llama_context_params params = llama_context_default_params();
    params.embeddings = true;
    params.pooling_type = LLAMA_POOLING_TYPE_MEAN;
    params.n_seq_max = llama_max_parallel_sequences();
    params.kv_unified = true;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "create a context");

    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (int s = 0; s < count; s++) {
        llama_pos pos = 0;
        add_text(batch, llama_model_get_vocab(model), s, &pos, texts[s], true);
    }
    decode(context, batch);

    int32_t width = llama_model_n_embd_out(model);
    const float *first = llama_get_embeddings_seq(context, 0);
    for (int s = 0; s < count; s++) {
        const float *other = llama_get_embeddings_seq(context, s);
        require(first && other, "get an embedding");
        double norms = sqrt(dot(first, first, width) * dot(other, other, width));
        printf("%.4f %s\n", dot(first, other, width) / norms, texts[s]);
    }

    llama_batch_ext_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
