// Owning pointers for the objects of llama.h.
#pragma once

#ifndef __cplusplus
#error "llama-cpp.h needs C++; C programs include llama.h"
#endif

#include <memory>

#include "llama.h"

namespace hearth {
template <typename T, void (*Free)(T *)> struct deleter {
    void operator()(T *object) const { Free(object); }
};
} // namespace hearth

// Declares TYPE_deleter and TYPE_ptr.
#define HEARTH_OWNER(type, release)                                                                \
    struct type##_deleter : hearth::deleter<type, release> {};                                     \
    using type##_ptr = std::unique_ptr<type, type##_deleter>

HEARTH_OWNER(llama_model, llama_model_free);
HEARTH_OWNER(llama_context, llama_free);
HEARTH_OWNER(llama_sampler, llama_sampler_free);
HEARTH_OWNER(llama_adapter_lora, llama_adapter_lora_free);
HEARTH_OWNER(llama_batch_ext, llama_batch_ext_free);

#undef HEARTH_OWNER
