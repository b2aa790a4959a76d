/* A file that cannot be used gives NULL and one message that names the cause. */
#include "smoke.h"

#ifdef _WIN32
#include <windows.h>
#endif

static struct llama_model *load(const char *path, enum llama_load_mode mode) {
    struct llama_model_params params = llama_model_default_params();
    params.load_mode = mode;
    return llama_model_load_from_file(path, params);
}

/* The library takes UTF-8 names everywhere, but on Windows `fopen` does not. */
static FILE *create(const char *path) {
#ifdef _WIN32
    wchar_t wide[4096];
    CHECK(MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, 4096));
    return _wfopen(wide, L"wb");
#else
    return fopen(path, "wb");
#endif
}

static const char *write_file(const char *name, const char *bytes, size_t size) {
    FILE *file = create(scratch(name));
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return scratch(name);
}

static void check_refused(const char *bytes, size_t size, const char *cause) {
    const char *path = write_file("bad.gguf", bytes, size);
    REFUSED(!load(path, LLAMA_LOAD_MODE_MMAP), cause);
    REFUSED(!load(path, LLAMA_LOAD_MODE_NONE), cause);
}

/* The place just past the first `name` in the file, which must hold it. */
static char *after(char *bytes, const char *name) {
    while (memcmp(bytes, name, strlen(name)) != 0) bytes++;
    return bytes + strlen(name);
}

/* Checks the refusal of the file with `length` bytes changed at `place`, and changes them back. */
static void check_patched(char *bytes, size_t size, char *place, const void *patch, size_t length, const char *cause) {
    char original[8];
    memcpy(original, place, length);
    memcpy(place, patch, length);
    check_refused(bytes, size, cause);
    memcpy(place, original, length);
}

void test_bad_files(void) {
    REFUSED(!load(scratch("missing.gguf"), LLAMA_LOAD_MODE_AUTO), "missing.gguf");
    REFUSED(!load(scratch("."), LLAMA_LOAD_MODE_AUTO), "file");
    REFUSED(!load(NULL, LLAMA_LOAD_MODE_AUTO), "NULL");

    size_t size;
    char *bytes = read_file(fixture("llama", "powerinfer.gguf"), &size);
    check_refused(bytes, 0, "cut");
    check_refused(bytes, 23, "cut");
    check_refused(bytes, size / 2, "tensor blk.");
    check_refused(bytes, size - 1, "tensor blk.");
    check_patched(bytes, size, bytes, "%PDF", 4, "GGUF");

    /* A key is followed by its type (4 bytes), then a string's length (8). */
    check_patched(bytes, size, after(bytes, "general.architecture") + 12, "nope!", 5, "nope!");
    /* A matrix's name is followed by its rank (4 bytes), two dimensions (16) and its type. */
    char *type = after(bytes, "blk.0.attn_q.weight") + 20;
    check_patched(bytes, size, type, &(int32_t){GGML_TYPE_I16}, 4, "blk.0.attn_q.weight");
    check_patched(bytes, size, type, &(int32_t){999}, 4, "999");

    struct llama_model *model = load(write_file("模型 é.gguf", bytes, size), LLAMA_LOAD_MODE_AUTO);
    CHECK(model);
    llama_model_free(model);
    free(bytes);
}
