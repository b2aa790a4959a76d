"""Calls the parts of llama.h that upstream's programs leave out, and prints the results as JSON.

Each scenario gives `exact` values, and `logits` that may differ by rounding.
"""

import ctypes
import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import llama_cpp as c
import numpy as np

MODEL, LORA, FIRST_SPLIT = (argument.encode() for argument in sys.argv[1:])
TOKENS = [504, 2009, 282, 260, 2605, 359, 12104, 28]
WIDTH = 576
FLOATS = ctypes.POINTER(ctypes.c_float)


def with_fields(params, fields):
    for name, value in fields.items():
        assert hasattr(params, name), name
        setattr(params, name, value)
    return params


def load(source=MODEL, **fields):
    return c.llama_model_load_from_file(source, with_fields(c.llama_model_default_params(), fields))


class Context:
    def __init__(self, handle):
        self.handle, self.memory = handle, c.llama_get_memory(handle)

    def decode(self, tokens, start=0, sequence=0, embeddings=None):
        batch = c.llama_batch_init(max(len(tokens), 1), 0 if embeddings is None else WIDTH, 1)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.pos[i], batch.n_seq_id[i], batch.logits[i] = start + i, 1, i == len(tokens) - 1
            batch.seq_id[i][0] = sequence
            if embeddings is None:
                batch.token[i] = token
        if embeddings is not None:
            ctypes.memmove(batch.embd, embeddings.ctypes.data, embeddings.nbytes)
        status = c.llama_decode(self.handle, batch)
        c.llama_batch_free(batch)
        return status

    def logits(self, *arguments, **options):
        """A sample of the last token's logits, less their mean, which softmax ignores."""
        assert self.decode(*arguments, **options) == 0
        row = np.array(c.llama_get_logits_ith(self.handle, -1)[:2048])
        return (row - row.mean()).tolist()

    def ranges(self):
        bounds = [c.llama_memory_seq_pos_min, c.llama_memory_seq_pos_max]
        return [[bound(self.memory, s) for bound in bounds] for s in range(c.llama_n_seq_max(self.handle))]


@contextmanager
def context(model=None, **fields):
    fields = {"n_ctx": 256, "n_threads": 2, "n_threads_batch": 2} | fields
    handle = c.llama_init_from_model(model or shared, with_fields(c.llama_context_default_params(), fields))
    assert handle, fields
    yield Context(handle)
    c.llama_free(handle)


def logits_of(model, **fields):
    assert model
    with context(model, **fields) as ctx:
        logits = ctx.logits(TOKENS)
    c.llama_model_free(model)
    return logits


def text(function, *arguments, size=4096):
    buffer = ctypes.create_string_buffer(b"?", size)
    return [function(*arguments, buffer, size), buffer.value.decode(errors="replace")]


def model_queries():
    names = [
        "n_ctx_train",
        "n_embd",
        "n_embd_inp",
        "n_embd_out",
        "n_layer",
        "n_layer_nextn",
        "n_head",
        "n_head_kv",
        "n_swa",
        "n_cls_out",
        "rope_type",
        "rope_freq_scale_train",
        "size",
        "n_params",
        "ftype",
        "has_encoder",
        "has_decoder",
        "decoder_start_token",
        "is_recurrent",
        "is_hybrid",
        "is_diffusion",
        "meta_count",
    ]
    exact = {name: getattr(c, f"llama_model_{name}")(shared) for name in names}
    indices = range(-1, exact["meta_count"] + 1)
    by_index = [c.llama_model_meta_key_by_index, c.llama_model_meta_val_str_by_index]
    exact["metadata"] = sorted([text(function, shared, i) for function in by_index] for i in indices)
    exact["cut"] = text(c.llama_model_meta_val_str, shared, b"general.architecture", size=3)
    exact["absent"] = text(c.llama_model_meta_val_str, shared, b"tokenizer.ggml.tokens")
    # The middle word is a size, which upstream guesses from the number of layers.
    exact["desc"] = text(c.llama_model_desc, shared)[1].split()[::2]
    exact["templates"] = [repr(c.llama_model_chat_template(shared, name)) for name in [None, b"tool_use"]]
    exact["ftypes"] = [c.llama_ftype_name(ftype | guessed).decode() for ftype in range(44) for guessed in [0, 1024]]
    exact["meta keys"] = [repr(c.llama_model_meta_key_str(key)) for key in range(-1, 13)]
    return exact, []


def context_sizes():
    exact = []
    for fields in [
        {"n_ctx": 1},
        {"n_ctx": 300, "n_batch": 64, "n_ubatch": 128},
        {"n_ctx": 1000, "n_seq_max": 3},
        {"n_ctx": 1000, "n_seq_max": 3, "kv_unified": True},
        {"n_ctx": 0, "n_ubatch": 0, "n_batch": 32},
        {"embeddings": True, "pooling_type": 1},
    ]:
        with context(**fields) as ctx:
            names = [
                "n_ctx",
                "n_ctx_seq",
                "n_batch",
                "n_ubatch",
                "n_seq_max",
                "n_threads",
                "pooling_type",
                "get_causal_attn",
            ]
            exact.append({name: getattr(c, f"llama_{name}")(ctx.handle) for name in names})
    return exact, []


def decode_codes():
    with context(n_seq_max=2, kv_unified=True) as ctx:
        exact = {
            "empty": ctx.decode([]),
            "token": [ctx.decode([-5]), ctx.decode([49152])],
            "sequence": ctx.decode([1], sequence=256),
            "good": ctx.decode(TOKENS),
            "gap": ctx.decode([1], start=20),
            "overlap": ctx.decode([1], start=3),
            "full": ctx.decode([1] * 250, sequence=1),
            "ranges": ctx.ranges(),
        }
        kinds = ["token", "probs_count", "logits_count", "candidates_count"]
        exact["sampled"] = [getattr(c, f"llama_get_sampled_{kind}_ith")(ctx.handle, -1) for kind in kinds]
        exact["candidates"] = c.llama_get_sampled_candidates_ith(ctx.handle, -1)[:49152:1000]
        abort = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda _: True)
        c.llama_set_abort_callback(ctx.handle, abort, None)
        exact["aborted"] = [ctx.decode([1], start=8), ctx.ranges()]
    return exact, []


def halve_positions(memory, count):
    """Upstream's division rotates the keys the wrong way, so its side makes the same moves one by one."""
    if b"Hearth" in c.llama_print_system_info():
        c.llama_memory_seq_div(memory, 0, -1, -1, 2)
    else:
        for pos in range(count):
            c.llama_memory_seq_add(memory, 0, pos, pos + 1, pos // 2 - pos)


def memory_operations():
    exact, logits = [], []
    for unified in [True, False]:
        with context(n_seq_max=2, kv_unified=unified) as ctx:
            memory = ctx.memory
            ctx.decode(TOKENS)
            c.llama_memory_seq_cp(memory, 0, 1, -1, -1)
            exact += [c.llama_memory_seq_rm(memory, 0, 6, -1), c.llama_memory_can_shift(memory), ctx.ranges()]
            logits += [ctx.logits([28], 6), ctx.logits([12104], 8, sequence=1)]
            c.llama_memory_seq_keep(memory, 0)
            c.llama_memory_seq_rm(memory, 1, -1, -1)
            c.llama_memory_seq_rm(memory, 0, 1, 3)
            c.llama_memory_seq_add(memory, 0, 3, -1, -2)
            exact.append(ctx.ranges())
            logits.append(ctx.logits([28], 5))
            halve_positions(memory, 6)
            exact.append(ctx.ranges())
            logits.append(ctx.logits([260], 3))
            c.llama_memory_clear(memory, True)
            exact.append(ctx.ranges())
    return exact, logits


def sequence_state():
    with context(n_seq_max=2) as ctx, tempfile.TemporaryDirectory() as folder:
        ctx.decode(TOKENS)
        size = c.llama_state_seq_get_size(ctx.handle, 0)
        data = (ctypes.c_uint8 * size)()
        exact = [c.llama_state_seq_get_data(ctx.handle, data, size, 0) == size]
        exact += [c.llama_state_seq_set_data(ctx.handle, data, size // 2, 1), ctx.ranges()]
        exact += [c.llama_state_seq_set_data(ctx.handle, data, size, 1) == size, ctx.ranges()]
        logits = [ctx.logits([28], 8, sequence=1)]

        path, tokens, count = f"{folder}/state".encode(), (c.llama_token * 8)(*TOKENS), ctypes.c_size_t()
        written = c.llama_state_seq_save_file(ctx.handle, path, 0, tokens, 8)
        exact.append(written == Path(path.decode()).stat().st_size)
        c.llama_memory_clear(ctx.memory, True)
        for room, capacity in [(None, 0), ((c.llama_token * 8)(), 7), ((c.llama_token * 8)(), 8)]:
            read = c.llama_state_seq_load_file(ctx.handle, path, 1, room, capacity, ctypes.byref(count))
            exact.append([read > 0, read == written, count.value, list(room or []), ctx.ranges()])
        logits.append(ctx.logits([28], 8, sequence=1))
    return exact, logits


def embedding_input():
    with context() as ctx:
        ctx.decode(TOKENS)
        rows = np.random.default_rng(1).normal(0, 0.1, (3, WIDTH)).astype(np.float32)
        return [], [ctx.logits([0] * 3, 8, embeddings=rows)]


def adapters():
    adapter = c.llama_adapter_lora_init(shared, LORA)
    exact = [c.llama_adapter_meta_count(adapter), text(c.llama_adapter_meta_val_str, adapter, b"adapter.lora.alpha")]
    exact += [c.llama_adapter_get_alora_n_invocation_tokens(adapter), bool(c.llama_adapter_lora_init(shared, MODEL))]
    with context() as ctx:
        handles, scales = (type(adapter) * 1)(adapter), (ctypes.c_float * 1)(0.7)
        exact.append(c.llama_set_adapters_lora(ctx.handle, handles, 1, scales))
        logits = [ctx.logits(TOKENS)]
        exact.append(c.llama_set_adapters_lora(ctx.handle, None, 0, None))

        vector = np.random.default_rng(2).normal(0, 1, 12 * WIDTH).astype(np.float32)
        data = vector.ctypes.data_as(FLOATS)
        for arguments in [(data, vector.size, WIDTH, 3, 10), (data, vector.size, 64, 3, 10), (None, 0, 0, 0, 0)]:
            exact.append(c.llama_set_adapter_cvec(ctx.handle, *arguments))
            c.llama_memory_clear(ctx.memory, True)
            logits.append(ctx.logits(TOKENS))
    c.llama_adapter_lora_free(adapter)
    return exact, logits


def load_modes():
    return [], [logits_of(load(load_mode=mode, check_tensors=mode == 0)) for mode in range(5)]


def sources():
    parts = sorted(str(path).encode() for path in Path(FIRST_SPLIT.decode()).parent.glob("*.gguf"))
    params = c.llama_model_default_params()
    logits = [logits_of(load(FIRST_SPLIT))]
    logits.append(logits_of(c.llama_model_load_from_splits((ctypes.c_char_p * len(parts))(*parts), len(parts), params)))
    exact = [bool(load(parts[1])), bool(c.llama_model_load_from_splits((ctypes.c_char_p * 1)(parts[0]), 1, params))]

    with tempfile.NamedTemporaryFile() as archive:
        archive.write(bytes(4096) + Path(MODEL.decode()).read_bytes())
        archive.flush()
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(libc.fopen(archive.name.encode(), b"rb"))
        libc.fseek(stream, ctypes.c_long(4096), 0)
        logits.append(logits_of(c.llama_model_load_from_file_ptr(stream, params)))
        libc.fclose(stream)

    with tempfile.TemporaryDirectory() as folder:
        c.llama_model_save_to_file(shared, f"{folder}/saved.gguf".encode())
        logits.append(logits_of(load(f"{folder}/saved.gguf".encode())))
    return exact, logits


def overrides():
    entries = (c.llama_model_kv_override * 3)()
    entries[0].key, entries[0].tag, entries[0].value.val_f64 = b"llama.rope.freq_base", 1, 500.0
    entries[1].key, entries[1].tag, entries[1].value.val_i64 = b"llama.context_length", 0, 1024
    model = load(kv_overrides=entries)
    exact = [c.llama_model_n_ctx_train(model)]
    logits = [logits_of(model), logits_of(load(), rope_freq_base=2000.0)]
    logits.append(logits_of(load(), rope_scaling_type=1, rope_freq_scale=0.5))
    logits.append(logits_of(load(), rope_scaling_type=2, rope_freq_scale=0.25, yarn_orig_ctx=2048))
    return exact, logits


def progress():
    seen = []
    record = c.llama_progress_callback(lambda done, _: seen.append(done) or True)
    c.llama_model_free(load(progress_callback=record))
    cancelled = load(progress_callback=c.llama_progress_callback(lambda done, _: done < 1))
    return [seen == sorted(seen), seen[0], seen[-1], bool(cancelled)], []


def non_causal():
    with context(attention_type=1) as ctx:
        return [c.llama_get_causal_attn(ctx.handle)], [ctx.logits(TOKENS)]


c.llama_backend_init()
shared = load()
scenarios = [model_queries, context_sizes, decode_codes, memory_operations, sequence_state, embedding_input]
scenarios += [adapters, load_modes, sources, overrides, progress, non_causal]
print(json.dumps({scenario.__name__: dict(zip(["exact", "logits"], scenario())) for scenario in scenarios}))
