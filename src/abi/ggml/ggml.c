/* The optional libggml. Hearth's backends are built in, so there are no plug-ins to load. */
#include "ggml-backend.h"

void ggml_backend_load_all(void) {}

void ggml_backend_load_all_from_path(const char *directory) { GGML_UNUSED(directory); }
