"""Runs the jobs of a JSON file through llama.h, and prints their results as JSON.

A job names a `model`, its `tokens`, and the `ways` to feed them. It may give `context` parameters, integer metadata
`overrides`, a `prompt` for the encoder, its `gpu_layers`, and how many of the `last` tokens' results are wanted. With
`work`, Hearth's count of the neurons that the CPU computed comes back under that name.
"""

import ctypes
import json
import sys
from pathlib import Path

import llama_cpp as c
import numpy as np


def load(job):
    params = c.llama_model_default_params()
    params.n_gpu_layers = job.get("gpu_layers", 0)
    overrides = (c.llama_model_kv_override * (len(job.get("overrides", {})) + 1))()
    for override, (key, value) in zip(overrides, job.get("overrides", {}).items()):
        override.tag, override.key, override.value.val_i64 = c.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode(), value
    params.kv_overrides = overrides
    model = c.llama_model_load_from_file(job["model"].encode(), params)
    assert model, job["model"]
    return model


class Context:
    def __init__(self, model, job):
        params = c.llama_context_default_params()
        fields = {
            "n_ctx": 2 * len(job["tokens"]),
            "n_batch": 8192,
            "n_seq_max": 2,
            "n_threads": 1,
            "n_threads_batch": 1,
        }
        for name, value in (fields | job.get("context", {})).items():
            assert hasattr(params, name), name
            setattr(params, name, value)
        self.handle = c.llama_init_from_model(model, params)
        assert self.handle
        self.embeds = params.embeddings
        self.width = (
            c.llama_model_n_embd(model) if self.embeds else c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
        )
        if "prompt" in job:
            self.call(c.llama_encode, job["prompt"], 0, [0, 1])

    def call(self, function, tokens, start, sequences):
        batch = c.llama_batch_init(len(tokens), 0, len(sequences))
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = token, start + i, len(sequences), 1
            for slot, sequence in enumerate(sequences):
                batch.seq_id[i][slot] = sequence
        assert function(self.handle, batch) == 0
        c.llama_batch_free(batch)

    def feed(self, tokens, start=0, chunk=None, sequence=0):
        rows, chunk = [], chunk or len(tokens)
        result = c.llama_get_embeddings_ith if self.embeds else c.llama_get_logits_ith
        for at in range(0, len(tokens), chunk):
            part = tokens[at : at + chunk]
            self.call(c.llama_decode, part, start + at, [sequence])
            rows += [
                np.ctypeslib.as_array(result(self.handle, i), [self.width])[:2048].copy() for i in range(len(part))
            ]
        return rows


def token_by_token(fresh, tokens):
    return fresh().feed(tokens, chunk=1)


def batched(fresh, tokens):
    return fresh().feed(tokens)


def restored(fresh, tokens):
    """Saves the context part way, and goes on in another."""
    first, second, cut = fresh(), fresh(), len(tokens) * 3 // 4
    first.feed(tokens[:cut])
    state = (ctypes.c_uint8 * c.llama_state_get_size(first.handle))()
    assert c.llama_state_get_data(first.handle, state, len(state)) == len(state)
    assert c.llama_state_set_data(second.handle, state, len(state)) == len(state)
    return second.feed(tokens[cut:], cut, chunk=1)


def moved(fresh, tokens):
    """Saves a sequence part way, and goes on under another number."""
    context, cut = fresh(), len(tokens) * 3 // 4
    context.feed(tokens[:cut])
    state = (ctypes.c_uint8 * c.llama_state_seq_get_size(context.handle, 0))()
    assert c.llama_state_seq_get_data(context.handle, state, len(state), 0) == len(state)
    assert c.llama_state_seq_set_data(context.handle, state, len(state), 1) == len(state)
    return context.feed(tokens[cut:], cut, sequence=1)


def shifted(fresh, tokens):
    """Drops some early tokens and closes the gap, as a full context does."""
    context, cut = fresh(), len(tokens) * 3 // 4
    memory = c.llama_get_memory(context.handle)
    context.feed(tokens[:cut])
    assert c.llama_memory_seq_rm(memory, 0, 2, 12)
    c.llama_memory_seq_add(memory, 0, 12, -1, -10)
    return context.feed(tokens[cut:], cut - 10)


def neurons_on_cpu(context):
    work = c.llama_cpp._lib.hearth_context_work
    fields = [(name, ctypes.c_uint64) for name in ["tokens", "computed", "total", "bytes"]]
    work.argtypes, work.restype = [ctypes.c_void_p], type("Work", (ctypes.Structure,), {"_fields_": fields})
    return work(context.handle).computed


def run(job):
    model, contexts = load(job), []

    def fresh():
        contexts.append(Context(model, job))
        return contexts[-1]

    ways = {way.__name__: way for way in [token_by_token, batched, restored, moved, shifted]}
    results = {way: np.array(ways[way](fresh, job["tokens"])[-job.get("last", 0) :]).tolist() for way in job["ways"]}
    if job.get("work"):
        results["work"] = sum(map(neurons_on_cpu, contexts))
    for context in contexts:
        c.llama_free(context.handle)
    c.llama_model_free(model)
    return results


c.llama_backend_init()
json.dump({name: run(job) for name, job in json.loads(Path(sys.argv[1]).read_text()).items()}, sys.stdout)
