// A caller that writes its own samplers, throws from them, and makes the mistakes that abort upstream.
#include <llama.h>

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#define CHECK(condition)                                                \
    do {                                                                \
        if (!(condition)) {                                             \
            std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            std::exit(1);                                               \
        }                                                               \
    } while (0)

// Runs a statement that must log exactly one error.
#define REFUSED(statement)  \
    do {                    \
        CHECK(errors == 0); \
        statement;          \
        CHECK(errors == 1); \
        errors = 0;         \
    } while (0)

static int errors, live_counters;
static bool throwing;
static llama_sampler_i *counter_table;

// These stand in for glibc's, so they see the library's allocations too.
static thread_local int allocations;
extern "C" void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
extern "C" void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
extern "C" void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
extern "C" void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }

// A sampler that selects the candidate whose index is the number of tokens accepted so far.
static llama_sampler *counter(int count) {
    live_counters++;
    return llama_sampler_init(counter_table, new int(count));
}

static int &count_of(const llama_sampler *sampler) { return *static_cast<int *>(sampler->ctx); }

// The table ends where a page does, so reading past this version's size faults.
static void make_counter_table() {
    const size_t page = sysconf(_SC_PAGESIZE);
    char *pages = static_cast<char *>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    counter_table = reinterpret_cast<llama_sampler_i *>(pages + page) - 1;
    counter_table->accept = [](llama_sampler *self, llama_token) { count_of(self)++; };
    counter_table->apply = [](llama_sampler *self, llama_token_data_array *candidates) {
        if (throwing) throw std::runtime_error("from a callback");
        candidates->selected = count_of(self);
    };
    counter_table->reset = [](llama_sampler *self) { count_of(self) = 0; };
    counter_table->clone = [](const llama_sampler *self) { return counter(count_of(self)); };
    counter_table->free = [](llama_sampler *self) {
        live_counters--;
        delete &count_of(self);
    };
}

static llama_sampler *chain_of(std::initializer_list<llama_sampler *> members) {
    llama_sampler *chain = llama_sampler_chain_init({/* no_perf */ false});
    for (llama_sampler *member : members) llama_sampler_chain_add(chain, member);
    return chain;
}

static void own_samplers(llama_context *context) {
    llama_sampler *chain = chain_of({llama_sampler_init_temp(0.5f), chain_of({counter(5)})});
    CHECK(llama_sampler_sample(chain, context, -1) == 5);
    llama_sampler *clone = llama_sampler_clone(chain);
    CHECK(llama_sampler_sample(chain, context, -1) == 6 && llama_sampler_sample(clone, context, -1) == 6);
    CHECK(llama_perf_sampler(chain).n_sample == 2 && llama_perf_sampler(chain).t_sample_ms > 0);
    llama_sampler_reset(chain);
    CHECK(llama_sampler_sample(chain, context, -1) == 0);
#ifdef ABI_1
    llama_sampler_copy(clone, chain);
    CHECK(llama_sampler_sample(chain, context, -1) == 7);
    REFUSED(llama_sampler_copy(llama_sampler_chain_get(chain, 0), chain));
#endif

    throwing = true;
    try {
        llama_sampler_sample(clone, context, -1);
    } catch (const std::runtime_error &) {
        throwing = false;
    }
    CHECK(!throwing && llama_sampler_sample(clone, context, -1) == 7);

    llama_sampler *temp = llama_sampler_chain_remove(chain, 0);
    CHECK(std::strcmp(temp->iface->name(temp), "temp") == 0 && llama_sampler_chain_n(chain) == 1);
    for (llama_sampler *sampler : {temp, chain, clone}) llama_sampler_free(sampler);
    CHECK(live_counters == 0);
}

static void exhausted_grammars(llama_context *context, const llama_vocab *vocab) {
    llama_sampler *zq = llama_sampler_init_grammar(vocab, "root ::= \"zqzq\"", "root");
    llama_sampler *chain = chain_of({llama_sampler_init_top_k(1), zq, llama_sampler_init_greedy()});
    REFUSED(CHECK(llama_sampler_sample(chain, context, -1) == LLAMA_TOKEN_NULL));
    llama_sampler_free(llama_sampler_chain_remove(chain, 0));
    CHECK(llama_vocab_get_text(vocab, llama_sampler_sample(chain, context, -1))[0] == 'z');
    llama_sampler_free(chain);

    chain = chain_of({llama_sampler_init_grammar(vocab, "root ::= \"a\"", "root"), llama_sampler_init_greedy()});
    const llama_token a = llama_sampler_sample(chain, context, -1);
    REFUSED(llama_sampler_accept(chain, a));
    CHECK(llama_vocab_is_eog(vocab, llama_sampler_sample(chain, context, -1)));
    llama_sampler_reset(chain);
    CHECK(llama_sampler_sample(chain, context, -1) == a);
    llama_sampler_free(chain);

    const char *pattern = "(";
    REFUSED(CHECK(!llama_sampler_init_grammar(vocab, "root ::= root \"a\"", "root")));
    REFUSED(CHECK(!llama_sampler_init_grammar_lazy_patterns(vocab, "root ::= .", "root", &pattern, 1, nullptr, 0)));
}

static void misused_chains(llama_context *context) {
    llama_sampler *greedy = llama_sampler_init_greedy(), *own = counter(0);
    llama_sampler *inner = chain_of({own, own, greedy}), *outer = chain_of({inner, greedy});
    REFUSED(llama_sampler_chain_add(inner, outer));
    REFUSED(llama_sampler_chain_add(outer, outer));
    REFUSED(llama_sampler_chain_add(outer, nullptr));
    REFUSED(llama_sampler_chain_add(greedy, outer));
    REFUSED(llama_sampler_free(greedy));
    REFUSED(llama_sampler_apply(outer, nullptr));
    REFUSED(CHECK(llama_perf_sampler(greedy).n_sample == 0));
    REFUSED(CHECK(llama_sampler_sample(outer, context, 99) == LLAMA_TOKEN_NULL));
    REFUSED(CHECK(llama_sampler_sample(nullptr, context, -1) == LLAMA_TOKEN_NULL));
    for (int depth = 2; depth < 32; depth++) outer = chain_of({outer});
    llama_sampler *too_deep = nullptr;
    REFUSED(too_deep = chain_of({outer}));
    CHECK(llama_sampler_sample(outer, context, -1) == llama_sampler_sample(greedy, context, -1));
    llama_sampler_free(too_deep);
    llama_sampler_free(outer);
    CHECK(live_counters == 0);
}

static void no_allocation_once_warm(llama_context *context, const llama_vocab *vocab) {
    const int32_t n_vocab = llama_vocab_n_tokens(vocab);
    const llama_logit_bias bias = {300, 1};
    const char *breaker = "\n";
    llama_sampler *chain = chain_of({
        llama_sampler_init_grammar(vocab, "root ::= ([a-z]+ \" \")*", "root"),
        llama_sampler_init_logit_bias(n_vocab, 1, &bias),
#ifdef ABI_1
        llama_sampler_init_penalties(n_vocab, 8, 1.1f, 0, 0),
        llama_sampler_init_dry(vocab, 0.8f, 1.75f, 1, 8, &breaker, 1),
#else
        llama_sampler_init_penalties(8, 1.1f, 0, 0),
        llama_sampler_init_dry(vocab, 512, 0.8f, 1.75f, 1, 8, &breaker, 1),
#endif
        llama_sampler_init_top_k(200), llama_sampler_init_typical(0.99f, 1), llama_sampler_init_top_p(0.99f, 1),
        llama_sampler_init_min_p(0.001f, 1), llama_sampler_init_xtc(0.5f, 0.1f, 1, 1),
        llama_sampler_init_temp_ext(1, 0.2f, 1), llama_sampler_init_dist(1),
    });
    for (bool warm : {false, true}) {
        llama_sampler_reset(chain);
        allocations = 0;
        for (int step = 0; step < 40; step++) CHECK(llama_sampler_sample(chain, context, -1) != LLAMA_TOKEN_NULL);
        CHECK((allocations == 0) == warm);
    }
    llama_sampler_free(chain);
}

int main(int, char **argv) {
    llama_log_set([](ggml_log_level level, const char *text, void *) {
        errors += level == GGML_LOG_LEVEL_ERROR;
        std::fputs(text, stderr);
    }, nullptr);
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    llama_context *context = llama_init_from_model(model, llama_context_default_params());
    llama_token prompt = 100;
    CHECK(llama_decode(context, llama_batch_get_one(&prompt, 1)) == 0);

    make_counter_table();
    own_samplers(context);
    exhausted_grammars(context, llama_model_get_vocab(model));
    misused_chains(context);
    no_allocation_once_warm(context, llama_model_get_vocab(model));
    CHECK(errors == 0);

    llama_free(context);
    llama_model_free(model);
    std::puts("passed");
}
