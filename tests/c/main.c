/* Usage: smoke FIXTURES_FOLDER SCRATCH_FOLDER */
#include "smoke.h"

llama_token tokens[N_TOKENS];

static const char *fixtures_folder, *scratch_folder;
static char last_error[1024], warnings[4096];
static int errors;

static void record(enum ggml_log_level level, const char *text, void *user_data) {
    (void)user_data;
    if (level == GGML_LOG_LEVEL_WARN) strncat(warnings, text, sizeof warnings - strlen(warnings) - 1);
    if (level != GGML_LOG_LEVEL_ERROR) return;
    snprintf(last_error, sizeof last_error, "%s", text);
    errors++;
    CHECK(!strstr(text, "internal error"));
}

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: failed: %s\n%d errors, the last: %s\n", file, line, condition, errors, last_error);
    exit(1);
}

void forget_errors(void) { errors = 0; }

bool one_error_names(const char *cause) { return errors == 1 && strstr(last_error, cause); }

void forget_warnings(void) { warnings[0] = 0; }

bool a_warning_names(const char *cause) { return strstr(warnings, cause); }

const char *fixture(const char *architecture, const char *extension) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s.%s", fixtures_folder, architecture, extension);
    return path;
}

const char *scratch(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", scratch_folder, name);
    return path;
}

char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    CHECK(file && fseek(file, 0, SEEK_END) == 0);
    *size = ftell(file);
    rewind(file);
    char *bytes = calloc(*size + 1, 1);
    CHECK(bytes && fread(bytes, 1, *size, file) == *size);
    fclose(file);
    return bytes;
}

struct llama_model *load_fixture(const char *architecture) {
    const char *path = fixture(architecture, "powerinfer.gguf");
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    CHECK(model);
    return model;
}

struct llama_context *new_context(struct llama_model *model) {
    struct llama_context *context = llama_init_from_model(model, llama_context_default_params());
    CHECK(context);
    return context;
}

int32_t decode(struct llama_context *context, int first, int count) {
    return llama_decode(context, llama_batch_get_one(tokens + first, count));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    fixtures_folder = argv[1];
    scratch_folder = argv[2];

    size_t size;
    char *text = read_file(fixture("tokens", "txt"), &size), *next = text;
    for (int i = 0; i < N_TOKENS; i++) tokens[i] = strtol(next + strspn(next, ", \n"), &next, 10);
    free(text);

    llama_log_set(record, NULL);
    llama_backend_init();
    CHECK(strstr(llama_print_system_info(), "Hearth") && strstr(llama_print_system_info(), hearth_version()));

    test_bad_files();
    test_bad_calls();
    test_inference();

    llama_backend_free();
    puts("C smoke test passed");
    return 0;
}
