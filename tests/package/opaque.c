/* Decodes a token with the default parameters of any version. Windows passes a large struct by reference, so one that is
 * larger than any version's will do. Usage: opaque MODEL */
#include <stdint.h>

typedef struct { uint64_t words[64]; } params;
typedef struct { uint64_t words[7]; } batch;

params llama_model_default_params(void), llama_context_default_params(void);
void *llama_model_load_from_file(const char *path, params), *llama_init_from_model(void *model, params);
uint32_t llama_n_batch(void *context);
batch llama_batch_get_one(int32_t *tokens, int32_t count);
int32_t llama_decode(void *context, batch);

int main(int argc, char **argv) {
    void *model = llama_model_load_from_file(argv[argc - 1], llama_model_default_params());
    params asked = llama_context_default_params();
    /* Every version starts with n_ctx and n_batch. */
    asked.words[0] = 256 | (uint64_t)96 << 32;
    void *context = llama_init_from_model(model, asked);
    return llama_n_batch(context) != 96 || llama_decode(context, llama_batch_get_one(&(int32_t){1}, 1));
}
