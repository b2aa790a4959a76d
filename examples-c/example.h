/* What chat.c, parallel.c and embeddings.c share. simple.c stands alone. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <llama.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TOKENS = 2048 };

static inline void require(bool ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "cannot %s\n", what);
    exit(1);
}

static inline void log_errors(enum ggml_log_level level, const char *text, void *stream) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, (FILE *)stream);
}

static inline struct llama_model *load_model(const char *path) {
    llama_log_set(log_errors, stderr);
    llama_backend_init();
    fprintf(stderr, "%s\n", llama_print_system_info());
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    require(model, "load the model");
    return model;
}

/* Appends `token` to `batch` at `pos` of `sequence`, and returns its index in the batch. */
static inline int32_t add_token(struct llama_batch_ext *batch, llama_seq_id sequence,
                                llama_pos pos, llama_token token, bool output) {
    int32_t index = llama_batch_ext_add_token(batch, sequence, token);
    require(index >= 0, "add a token to the batch");
    llama_batch_ext_set_pos(batch, index, &pos);
    llama_batch_ext_set_output_logits(batch, index, output);
    return index;
}

/* Appends the tokens of `text` from position `*pos` on, and advances it. Returns the index of the
 * last token, the only one with an output unless `all_outputs` is set. */
static inline int32_t add_text(struct llama_batch_ext *batch, const struct llama_vocab *vocab,
                               llama_seq_id sequence, llama_pos *pos, const char *text,
                               bool all_outputs) {
    llama_token tokens[MAX_TOKENS];
    int32_t count = llama_tokenize(vocab, text, strlen(text), tokens, MAX_TOKENS, *pos == 0, true);
    require(count > 0, "tokenize the text");
    int32_t index = -1;
    for (int32_t i = 0; i < count; i++)
        index = add_token(batch, sequence, (*pos)++, tokens[i], all_outputs || i == count - 1);
    return index;
}

/* Runs the batch and empties it for the next step. */
static inline void decode(struct llama_context *context, struct llama_batch_ext *batch) {
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "decode");
    llama_batch_ext_clear(batch);
}

/* Appends the text of `token` to the string in `text`, and returns where that text starts. */
static inline const char *append_piece(const struct llama_vocab *vocab, llama_token token,
                                       char *text, size_t capacity) {
    size_t used = strlen(text);
    int32_t length = llama_token_to_piece(vocab, token, text + used, capacity - used - 1, 0, false);
    require(length >= 0, "fit the answer in its buffer");
    text[used + length] = '\0';
    return text + used;
}

#endif
