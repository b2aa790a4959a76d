/* The backend loader that llama.cpp programs call first. It lives in Hearth's optional libggml. */
#ifndef HEARTH_GGML_BACKEND_H
#define HEARTH_GGML_BACKEND_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Hearth's backends are built in, so these have nothing to load. */
void ggml_backend_load_all(void);
void ggml_backend_load_all_from_path(const char *directory);

#ifdef __cplusplus
}
#endif

#endif
