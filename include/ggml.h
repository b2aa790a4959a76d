/* The few ggml names that llama.h and small llama.cpp programs mention.
 *
 * Hearth contains no ggml. The functions below live in its optional libggml-base; a program
 * that builds ggml graphs of its own needs the real ggml's headers and libraries instead. */
#ifndef HEARTH_GGML_H
#define HEARTH_GGML_H

#include "ggml-types.h"

#define GGML_DEFAULT_N_THREADS 4
#define GGML_MAX_N_THREADS 512

#define GGML_UNUSED(x) ((void)(x))
#define GGML_ABORT(...) ggml_abort(__FILE__, __LINE__, __VA_ARGS__)
#define GGML_ASSERT(x) ((x) ? (void)0 : GGML_ABORT("assertion failed: %s", #x))

#ifdef __cplusplus
extern "C" {
#endif

/* Prints the place and a printf-style message to stderr, then aborts. Hearth never calls it. */
#if defined(__GNUC__)
__attribute__((noreturn))
#elif defined(_MSC_VER)
__declspec(noreturn)
#endif
void ggml_abort(const char *file, int line, const char *format, ...);

/* A monotonic clock with an arbitrary origin. It needs no initialization. */
void ggml_time_init(void);
int64_t ggml_time_ms(void);
int64_t ggml_time_us(void);

#ifdef __cplusplus
}
#endif

#endif
