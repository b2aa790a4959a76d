"""A host program: it opens a library as a binding would, and listens to its log."""

import ctypes as c
import os
import re
import resource
import threading
from pathlib import Path

from exports import ROOT

BUILT = Path(os.environ.get("HEARTH_TEST_BUILT", ROOT / "target/debug")).resolve()
SAMPLES = Path(os.environ.get("HEARTH_TEST_SAMPLES", ROOT / "target/samples")).resolve()
SPARSE_MODEL = ROOT / "tests/fixtures/llama.powerinfer.gguf"
ERROR_LEVEL = 4
FAILED = -(2**31)
MIB = 1 << 20


def sample(name):
    return SAMPLES / "models" / f"{name}.gguf"


def array(values, kind=c.c_int32):
    return (kind * len(values))(*values)


def status(field, process="self"):
    """A figure from /proc, in bytes where it is a size."""
    number, unit = re.search(rf"{field}:\s*(\d+)( kB)?", Path(f"/proc/{process}/status").read_text()).groups()
    return int(number) << (10 if unit else 0)


def cap_memory(more):
    """Leaves the process this many more bytes of address space."""
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + more, resource.getrlimit(resource.RLIMIT_AS)[1]))


def on_threads(*jobs, stack=0):
    """Runs each job on a thread of its own, and returns their results."""
    results = {}
    threading.stack_size(stack)
    threads = [threading.Thread(target=lambda job=job: results.update({job: job()})) for job in jobs]
    for step in [threading.Thread.start, threading.Thread.join]:
        for thread in threads:
            step(thread)
    return [results[job] for job in jobs]


class Host:
    """`host.x` is the export `llama_x`, unless it is one of the short cuts below."""

    def __init__(self, abi):
        self.abi, self.errors = abi, []
        self.library = c.CDLL(BUILT / ("libllama.so" if abi.name == "v1" else f"libllama_{abi.name}.so"))
        self.sink = c.CFUNCTYPE(None, c.c_int, c.c_char_p, c.c_void_p)(self.record)
        self.log_set(self.sink, None)
        self.backend_init()

    def record(self, level, text, _):
        if level == ERROR_LEVEL:
            self.errors.append(text.decode(errors="replace"))

    def export(self, symbol):
        _, parameters, result = self.abi.functions[symbol]
        function = self.library[symbol]
        function.argtypes, function.restype = [self.abi.ctype(kind) for _, kind in parameters], self.abi.ctype(result)
        return function

    def __getattr__(self, name):
        setattr(self, name, self.export(f"llama_{name}"))
        return getattr(self, name)

    def take_errors(self):
        errors, self.errors = self.errors, []
        assert not any("internal error" in line for line in errors), errors
        return errors

    def refused(self, result, failure, cause=""):
        """The call gave `failure`, and logged the only error since the last check, which names `cause`."""
        errors = self.take_errors()
        assert result == failure and len(errors) == 1 and cause in errors[0], (result, errors)

    def params(self, kind, **fields):
        params = getattr(self, f"{kind}_default_params")()
        for name, value in fields.items():
            assert hasattr(params, name)
            setattr(params, name, value)
        return params

    def model(self, path=None, mapped=True, **fields):
        fields |= {"load_mode": int(mapped)} if self.abi.name == "v1" else {"use_mmap": mapped}
        path = os.fsencode(path or sample("llama"))
        return self.model_load_from_file(path, self.params("model", **{"n_gpu_layers": 0} | fields))

    def vocab(self, path=None):
        return self.model_get_vocab(self.model(path, vocab_only=True))

    def context(self, model, threads=1, **fields):
        return self.init_from_model(model, self.params("context", n_threads=threads, n_threads_batch=threads, **fields))

    def feed(self, context, tokens):
        tokens = array(tokens)
        return self.decode(context, self.batch_get_one(tokens, len(tokens)))

    def chain(self, *samplers):
        chain = self.sampler_chain_init(self.sampler_chain_default_params())
        for sampler in samplers:
            self.sampler_chain_add(chain, sampler)
        return chain

    def generate(self, context, count=8):
        """Starts afresh and draws seeded tokens. Gives each with its logit."""
        self.memory_clear(self.get_memory(context), False)
        sampler, tokens, drawn = self.sampler_init_dist(1), [1, 5, 9], []
        for _ in range(count):
            assert self.feed(context, tokens) == 0, self.errors
            tokens = [self.sampler_sample(sampler, context, -1)]
            drawn.append((tokens[0], c.cast(self.get_logits_ith(context, -1), c.POINTER(c.c_float))[tokens[0]]))
        self.sampler_free(sampler)
        return drawn

    def tokens(self, vocab, text, special=False):
        room = (c.c_int32 * (3 * len(text) + 8))()
        count = self.tokenize(vocab, text, len(text), room, len(room), special, special)
        assert count >= 0, self.errors
        return (c.c_int32 * count).from_buffer(room)

    def text(self, vocab, tokens, size=4096):
        room = c.create_string_buffer(size)
        length = self.detokenize(vocab, tokens, len(tokens), room, size, False, False)
        assert length >= 0, self.errors
        return room.raw[:length]
