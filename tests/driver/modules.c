// Modules. The image that the library passes is never run: it only has to be made from the same
// source as the emulated kernels, and to name each function that is asked for.

#include "driver.h"

#include <string.h>

#define TEXT(macro) TEXT_OF(macro)
#define TEXT_OF(tokens) #tokens

extern const Kernel __start_gpu_kernels[], __stop_gpu_kernels[];

static bool mentions(const char *image, size_t bytes, const char *name) {
    return memmem(image, bytes, name, strlen(name)) != NULL;
}

int load_module(void **module, const char *image, size_t bytes) {
    if (!mentions(image, bytes, TEXT(SOURCE_MARK)))
        violation("the embedded kernels were not built from this source: run `make kernels`, then rebuild");
    Object *object = create_object(MODULE);
    if (!object) return OUT_OF_MEMORY;
    object->data = (char *)image;
    object->bytes = bytes;
    *module = object;
    return OK;
}

int find_function(const void **function, void *module, const char *name) {
    const Object *object = object_of(module, MODULE);
    for (const Kernel *kernel = __start_gpu_kernels; kernel < __stop_gpu_kernels; kernel++) {
        if (strcmp(kernel->name, name) || !mentions(object->data, object->bytes, name)) continue;
        *function = kernel;
        return OK;
    }
    return NOT_FOUND;
}
