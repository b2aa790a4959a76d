/* Tests of libllama as a C program sees it, on the tiny models in tests/fixtures. */
#ifndef SMOKE_H
#define SMOKE_H

#include <hearth.h>
#include <llama.h>

#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

/* `failed` must hold, and evaluating it must log exactly one error, which mentions `cause`. */
#define REFUSED(failed, cause) (forget_errors(), CHECK(failed), CHECK(one_error_names(cause)))

enum { N_VOCAB = 384, N_TOKENS = 48 };

/* The ids of tokens.txt. */
extern llama_token tokens[N_TOKENS];

_Noreturn void fail(const char *file, int line, const char *condition);
void forget_errors(void);
bool one_error_names(const char *cause);
void forget_warnings(void);
bool a_warning_names(const char *cause);

/* Each returns a buffer that its next call reuses. */
const char *fixture(const char *architecture, const char *extension);
const char *scratch(const char *name);

char *read_file(const char *path, size_t *size);
struct llama_model *load_fixture(const char *architecture);
struct llama_context *new_context(struct llama_model *model);
int32_t decode(struct llama_context *context, int first, int count);

void test_bad_files(void);
void test_bad_calls(void);
void test_inference(void);

#endif
