/* Asks for a GPU, so that the log says what became of each driver. Usage: drivers MODEL */
#include <llama.h>

int main(int argc, char **argv) {
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 99;
    struct llama_model *model = llama_model_load_from_file(argv[argc - 1], params);
    struct llama_context *context = llama_init_from_model(model, llama_context_default_params());
    return llama_decode(context, llama_batch_get_one(&(llama_token){1}, 1));
}
