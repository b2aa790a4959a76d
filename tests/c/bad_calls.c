/* A bad call returns its failure value and logs one reason, and the next good call works. */
#include "smoke.h"

static void bad_batches(struct llama_model *model) {
    struct llama_context_params params = llama_context_default_params();
    params.n_batch = 8;
    struct llama_context *context = llama_init_from_model(model, params);
    llama_memory_t memory = llama_get_memory(context);

    REFUSED(!llama_get_logits_ith(context, 0), "llama_get_logits_ith");
    REFUSED(decode(context, 0, 9) == -1, "n_batch");
    REFUSED(decode(context, 0, 0) == -1, "llama_decode");
    REFUSED(decode(context, 0, -1) == -1, "negative");
    REFUSED(llama_decode(context, llama_batch_get_one(NULL, 1)) == -1, "llama_decode");
    REFUSED(llama_decode(context, llama_batch_get_one(&(llama_token){N_VOCAB}, 1)) == -1, "384");
    REFUSED(llama_decode(NULL, llama_batch_get_one(tokens, 1)) == -1, "NULL");
    REFUSED(!llama_memory_seq_rm(memory, 1000, -1, -1), "1000");
    CHECK(llama_memory_seq_pos_max(memory, 0) == -1);

    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    REFUSED(llama_batch_ext_add_token(batch, 0, -7) == -2, "-7");
    REFUSED(llama_batch_ext_add_token(batch, 1, 5) == -3, "sequence");
    REFUSED(!llama_batch_ext_set_output_logits(batch, 0, true), "entry");
    for (llama_pos i = 0; i < 8; i++) {
        CHECK(llama_batch_ext_add_token(batch, 0, tokens[i]) == i && llama_batch_ext_set_pos(batch, i, &i));
    }
    CHECK(llama_batch_ext_add_token(batch, 0, 5) == -1);
    REFUSED(llama_process(context, (enum llama_process_type)7, batch) == -1, "7");
    CHECK(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0);

    REFUSED(llama_state_set_data(context, (const uint8_t *)"not a state at all", 18) == 0, "state");
    CHECK(llama_memory_seq_pos_max(memory, 0) == 7);
    llama_free(context);
    llama_batch_ext_free(batch);
}

static bool observe(struct ggml_tensor *tensor, bool ask, void *user_data) { return tensor || ask || user_data; }

static void bad_contexts(struct llama_model *model) {
    const struct llama_context_params defaults = llama_context_default_params();
    struct llama_context_params params;
    REFUSED(!llama_init_from_model(NULL, defaults), "NULL");
    params = defaults, params.cb_eval = observe;
    REFUSED(!llama_init_from_model(model, params), "cb_eval");
    params = defaults, params.type_k = (enum ggml_type)77;
    REFUSED(!llama_init_from_model(model, params), "77");
    params = defaults, params.n_seq_max = 257;
    REFUSED(!llama_init_from_model(model, params), "256");
    params = defaults, params.n_ctx = UINT32_MAX;
    REFUSED(!llama_init_from_model(model, params), "llama_init_from_model");
}

static bool use_context(void *context) { return llama_memory_seq_pos_max(llama_get_memory(context), 0) == -1; }

/* A callback that turns back to the busy context is refused; waiting for it would never end. */
static void reentry(struct llama_model *model) {
    struct llama_context *context = new_context(model);
    CHECK(decode(context, 0, 2) == 0);
    llama_set_abort_callback(context, use_context, context);
    CHECK(decode(context, 2, 1) == 2);
    llama_set_abort_callback(context, NULL, NULL);
    CHECK(decode(context, 2, 1) == 0);
    llama_free(context);
}

void test_bad_calls(void) {
    struct llama_model *model = load_fixture("llama");
    bad_batches(model);
    bad_contexts(model);
    reentry(model);
    llama_model_free(model);

    REFUSED(!llama_model_init_from_user(NULL, NULL, NULL, llama_model_default_params()), "does not support");
    REFUSED(!hearth_setting_set("HEARTH_NOPE", "1"), "HEARTH_NOPE");
    char value[8];
    CHECK(hearth_setting_set("HEARTH_VRAM_BUDGET", "2G"));
    CHECK(hearth_setting_get("HEARTH_VRAM_BUDGET", value, sizeof value) == 2 && strcmp(value, "2G") == 0);
    CHECK(hearth_setting_set("HEARTH_VRAM_BUDGET", NULL));
}
