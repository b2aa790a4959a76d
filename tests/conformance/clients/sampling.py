"""The sampling calls of one libllama, through ctypes. It serves both ABIs and needs no binding."""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
BIAS = np.dtype([("token", "i4"), ("bias", "f4")])
# The size of llama_model_params, and the offset of its vocab_only.
MODEL_PARAMS = {"1.0": (80, 72), "b9222": (72, 64)}
STRINGS = POINTER(c_char_p)
LAZY = [c_void_p, c_char_p, c_char_p, STRINGS, c_size_t, POINTER(c_int32), c_size_t]
SAME_IN_BOTH = {
    "greedy": [],
    "dist": [c_uint32],
    "top_k": [c_int32],
    "top_p": [c_float, c_size_t],
    "min_p": [c_float, c_size_t],
    "typical": [c_float, c_size_t],
    "temp": [c_float],
    "temp_ext": [c_float, c_float, c_float],
    "xtc": [c_float, c_float, c_size_t, c_uint32],
    "top_n_sigma": [c_float],
    "mirostat": [c_int32, c_uint32, c_float, c_float, c_int32],
    "mirostat_v2": [c_uint32, c_float, c_float],
    "adaptive_p": [c_float, c_float, c_uint32],
}


class Array(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def strings(texts):
    return (c_char_p * len(texts))(*(text.encode() for text in texts)), len(texts)


def candidates(ids, logits=0.0):
    rows = np.zeros(len(ids), CANDIDATE)
    rows["id"], rows["logit"] = ids, logits
    return rows


class Llama:
    def __init__(self, path, abi, model):
        self.library, self.abi = ctypes.CDLL(str(path)), abi
        self.function("backend_init", None)()
        size, vocab_only = MODEL_PARAMS[abi]
        params_type = type("Params", (ctypes.Structure,), {"_fields_": [("words", c_int64 * (size // 8))]})
        params = self.function("model_default_params", params_type)()
        ctypes.memset(ctypes.addressof(params) + vocab_only, 1, 1)
        loaded = self.function("model_load_from_file", c_void_p, c_char_p, params_type)(str(model).encode(), params)
        assert loaded, f"cannot load {model}"
        self.vocab = self.function("model_get_vocab", c_void_p, c_void_p)(loaded)
        self.n_vocab = self.function("vocab_n_tokens", c_int32, c_void_p)(self.vocab)
        self.accept = self.function("sampler_accept", None, c_void_p, c_int32)
        self.reset = self.function("sampler_reset", None, c_void_p)
        self.free = self.function("sampler_free", None, c_void_p)
        self.clone = self.function("sampler_clone", c_void_p, c_void_p)
        self.name = self.function("sampler_name", c_char_p, c_void_p)
        self.seed = self.function("sampler_get_seed", c_uint32, c_void_p)
        self.apply_to_array = self.function("sampler_apply", None, c_void_p, c_void_p)

    def function(self, name, result, *arguments):
        return ctypes.CFUNCTYPE(result, *arguments)((f"llama_{name}", self.library))

    def constructor(self, kind, *arguments):
        return self.function(f"sampler_init_{kind}", c_void_p, *arguments)

    def tokenize(self, text):
        encoded = text.encode()
        tokens = (c_int32 * (len(encoded) + 1))()
        call = self.function("tokenize", c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool)
        return tokens[: call(self.vocab, encoded, len(encoded), tokens, len(tokens), False, True)]

    def is_eog(self, token):
        return self.function("vocab_is_eog", c_bool, c_void_p, c_int32)(self.vocab, token)

    def sampler(self, kind, *settings):
        if kind in SAME_IN_BOTH:
            return self.constructor(kind, *SAME_IN_BOTH[kind])(*settings)
        return getattr(self, kind)(*settings)

    def chain(self, *members):
        chain = self.function("sampler_chain_init", c_void_p, c_bool)(True)
        for member in members:
            self.function("sampler_chain_add", None, c_void_p, c_void_p)(chain, self.sampler(*member))
        return chain

    def penalties(self, *settings):
        n_vocab = [self.n_vocab] if self.abi == "1.0" else []
        types = [c_int32] * (len(n_vocab) + 1) + [c_float] * 3
        return self.constructor("penalties", *types)(*n_vocab, *settings)

    def dry(self, multiplier, base, allowed, window, breakers):
        n_ctx_train = [24] if self.abi == "b9222" else []
        types = [c_void_p, *[c_int32] * len(n_ctx_train), c_float, c_float, c_int32, c_int32, STRINGS, c_size_t]
        make = self.constructor("dry", *types)
        return make(self.vocab, *n_ctx_train, multiplier, base, allowed, window, *strings(breakers))

    def logit_bias(self, pairs):
        biases = np.array([tuple(pair) for pair in pairs], BIAS)
        return self.constructor("logit_bias", c_int32, c_int32, c_void_p)(self.n_vocab, len(pairs), biases.ctypes.data)

    def infill(self):
        return self.constructor("infill", c_void_p)(self.vocab)

    def grammar(self, text):
        return self.constructor("grammar", c_void_p, c_char_p, c_char_p)(self.vocab, text.encode(), b"root")

    def lazy_grammar(self, kind, text, patterns, tokens):
        listed = (c_int32 * len(tokens))(*tokens)
        return self.constructor(kind, *LAZY)(
            self.vocab, text.encode(), b"root", *strings(patterns), listed, len(tokens)
        )

    def apply(self, sampler, rows):
        """Runs the sampler in place, and returns the rows that are left and the array's header."""
        array = Array(rows.ctypes.data, len(rows), -1, False)
        self.apply_to_array(sampler, byref(array))
        start = (array.data - rows.ctypes.data) // CANDIDATE.itemsize
        return rows[start : start + array.size], array

    def allowed(self, grammar, ids):
        rows, _ = self.apply(grammar, candidates(ids))
        return rows["id"][rows["logit"] == 0]


def serve(run_case):
    """Answers each JSON case on stdin with the library, ABI and model named on the command line."""
    llama = Llama(*sys.argv[1:])
    json.dump([run_case(llama, **case) for case in json.load(sys.stdin)], sys.stdout)
