"""The vocabulary and chat functions of one libllama, through ctypes, and small GGUF files to call them on."""

import ctypes
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from functools import cache

import peers
import synth

FAILED = -(2**31)
ERROR_LEVEL = 4
ROLES = ["bos", "eos", "eot", "sep", "nl", "pad", "mask"]
ROLES += ["fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep"]
LogCallback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)


class ModelParams(ctypes.Structure):
    _fields_ = [("before", c_void_p * 9), ("vocab_only", c_bool), ("after", c_bool * 7)]


class Message(ctypes.Structure):
    _fields_ = [("role", c_char_p), ("content", c_char_p)]


SIGNATURES = {
    "print_system_info": (c_char_p,),
    "log_set": (None, LogCallback, c_void_p),
    "model_default_params": (ModelParams,),
    "model_load_from_file": (c_void_p, c_char_p, ModelParams),
    "model_get_vocab": (c_void_p, c_void_p),
    "model_free": (None, c_void_p),
    "tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "token_to_piece": (c_int32, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_bool),
    "detokenize": (c_int32, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "vocab_get_text": (c_char_p, c_void_p, c_int32),
    "vocab_get_score": (c_float, c_void_p, c_int32),
    "vocab_get_attr": (c_int32, c_void_p, c_int32),
    "vocab_is_eog": (c_bool, c_void_p, c_int32),
    "vocab_is_control": (c_bool, c_void_p, c_int32),
    "vocab_get_suppress_tokens": (POINTER(c_int32), c_void_p, POINTER(c_int32)),
    "chat_apply_template": (c_int32, c_char_p, POINTER(Message), c_size_t, c_bool, c_void_p, c_int32),
    "chat_builtin_templates": (c_int32, POINTER(c_char_p), c_size_t),
    **{f"vocab_{name}": (c_int32, c_void_p) for name in ["type", "n_tokens", *ROLES]},
    **{f"vocab_get_add_{name}": (c_bool, c_void_p) for name in ["bos", "eos", "sep"]},
}


class Api:
    """Has each function of SIGNATURES as an attribute. Opened by its full path, so that two can share a process."""

    def __init__(self, path, ours):
        library = ctypes.CDLL(str(path), mode=ctypes.RTLD_LOCAL)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"llama_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.errors = []
        self.callback = LogCallback(lambda level, line, _: self.errors.append(line) if level == ERROR_LEVEL else None)
        self.log_set(self.callback, None)
        assert (b"hearth" in self.print_system_info().lower()) == ours, f"{path} is not the library it should be"

    def load(self, path):
        params = self.model_default_params()
        params.vocab_only = True
        return self.model_load_from_file(bytes(path), params)

    @contextmanager
    def vocab(self, path):
        model = self.load(path)
        assert model, self.errors[-3:]
        try:
            yield Vocab(self, self.model_get_vocab(model))
        finally:
            self.model_free(model)


@cache
def ours():
    return Api(peers.STAGE / "lib" / "libllama.so.1", ours=True)


@cache
def theirs():
    return Api(peers.upstream_bin() / "libllama.so.1", ours=False)


class Vocab:
    def __init__(self, api, handle):
        self.api, self.handle = api, handle
        self.size = api.vocab_n_tokens(handle)
        self.scratch = ctypes.create_string_buffer(1 << 16)

    def query(self, name, *arguments):
        return getattr(self.api, f"vocab_{name}")(self.handle, *arguments)

    def tokenize(self, text, add_special=False, parse_special=False):
        tokens = (c_int32 * (4 * len(text) + 16))()
        count = self.api.tokenize(self.handle, text, len(text), tokens, len(tokens), add_special, parse_special)
        assert count >= 0, (count, self.api.errors[-1:])
        return tokens[:count]

    def piece(self, token, lstrip=0, special=True, size=1 << 16):
        """The bytes, or the negative result."""
        count = self.api.token_to_piece(self.handle, token, self.scratch, size, lstrip, special)
        return self.scratch[:count] if count >= 0 else count

    def detokenize(self, tokens, remove_special=False, unparse_special=True, size=1 << 16):
        """The bytes, or the negative result."""
        array, text = (c_int32 * len(tokens))(*tokens), ctypes.create_string_buffer(size)
        count = self.api.detokenize(self.handle, array, len(tokens), text, size, remove_special, unparse_special)
        return text[:count] if count >= 0 else count


def typed(value):
    """A value with its GGUF type. A bytearray is an array of bytes, and an integer in a list is signed."""
    if isinstance(value, bytearray):
        return synth.ARR, (0, value)
    if isinstance(value, list):
        return synth.ARR, (synth.I32 if isinstance(value[0], int) else typed(value[0])[0], value)
    return {str: synth.STR, bytes: synth.STR, bool: 7, int: synth.U32, float: synth.FLT}[type(value)], value


def write_vocab(path, keys, general=None):
    """Writes a file with no tensors. `keys` go under tokenizer.ggml, and `general` as they are."""
    metadata = {"general.architecture": "llama", **(general or {})}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    synth.write_gguf(path, b"GGUF", {key: typed(value) for key, value in metadata.items()}, [])
    return path
