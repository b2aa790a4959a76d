"""Calls every export with NULL and out-of-range arguments, chosen by each parameter's type and name.

From a valid call, one parameter or struct field is spoiled at a time, and then several at once.
"""

import ctypes as c
import math
import os
import random
import re
import shutil
from functools import cached_property

import pytest
from exports import ABIS
from host import MIB, array, sample

OUT_OF_RANGE = {
    "bool": [False, True],
    "i32": [-1, 1, 300, 2**31 - 1, -(2**31)],
    "u32": [0, 1, 300, 2**31, 2**32 - 1],
    "i64": [-1, 2**63 - 1, -(2**63)],
    "usize": [1, 2**63, 2**64 - 1],
    "f32": [0, -1, 3e38, math.inf, -math.inf, math.nan],
}
STRINGS = [None, b"", b".", b"\xff\xfe%n", b"a" * 70_000]
HANDLES = ["model", "context", "vocab", "sampler", "adapter_lora", "batch_ext", "memory_i", "grammar"]
# A length that overstates its buffer is the caller's fault, so lengths are only large when the buffers are NULL.
LENGTH = re.compile(r"(^|_)(n|num|len|maxlen|length|size|count|capacity)(_|$)")
COMBINATIONS = 6

# These take a NULL handle for "none", as upstream does.
ACCEPTS_NULL = re.compile(
    r"free|llama_memory_|llama_get_memory$|llama_perf_context(_print)?$|llama_set_sampler|state_src|init_impl"
    r"|llama_sampler_(accept|apply|reset|clone|copy|chain_get|init_dry)$"
)
# These fail with a value that is not zero, false, NULL or negative.
ODD_FAILURES = {"llama_model_quantize": 1, "llama_sampler_get_seed": 2**32 - 1, "llama_model_ftype": 1024}
ODD_FAILURES["llm_arch_from_string"] = 180


class Objects:
    """Fresh, valid arguments for one call. Each is made when it is first needed."""

    def __init__(self, host, function):
        self.host, self.function = host, function

    @cached_property
    def model(self):
        return self.host.model()

    @cached_property
    def context(self):
        context = self.host.context(self.model, n_ctx=256, n_ubatch=8)
        assert self.host.feed(context, [1, 2]) == 0
        return context

    @cached_property
    def buffer(self):
        return c.create_string_buffer(MIB // 16)

    def handle(self, kind):
        host = self.host
        match kind:
            case "model" | "context":
                return getattr(self, kind)
            case "vocab":
                return host.model_get_vocab(self.model)
            case "sampler":
                return host.chain(host.sampler_init_top_k(5), host.sampler_init_dist(1))
            case "adapter_lora":
                return host.adapter_lora_init(self.model, bytes(sample("lora")))
            case "grammar":
                init = next(symbol for symbol in host.abi.functions if "llama_grammar_init_impl" in symbol)
                return host.export(init)(None, b'root ::= "a"', b"root", False, None, 0, None, 0)
            case "memory_i":
                return host.get_memory(self.context)
        batch = host.batch_ext_init(self.context)
        host.batch_ext_set_pos(batch, host.batch_ext_add_token(batch, 0, 5), array([2]))
        return batch

    def string(self, name):
        if "path" not in name and "fname" not in name:
            known = {"grammar_root": b"root", "root": b"root", "tmpl": b"chatml", "name": b"HEARTH_DEVICE"}
            return known.get(name, b'root ::= "a"')
        if "state" in self.function:
            assert self.host.state_save_file(self.context, name.encode(), None, 0)
        else:
            # A mapped file must not be overwritten in place.
            os.replace(shutil.copy(sample("lora" if "lora" in self.function else "llama"), "copy"), name)
        return name.encode()

    def struct(self, kind):
        if kind == "llama_batch":
            batch = self.host.batch_init(4, 0, 1)
            batch.n_tokens = 1
            c.cast(batch.pos, c.POINTER(c.c_int32))[0], c.cast(batch.n_seq_id, c.POINTER(c.c_int32))[0] = 2, 1
            return batch
        if kind == "llama_embd":
            return self.host.abi.ctype(kind)(c.addressof(self.buffer), 1, 32)
        defaults = kind.replace("_params", "_default_params")
        return self.host.export(defaults)() if defaults in self.host.abi.functions else self.host.abi.ctype(kind)()

    def valid(self, name, kind):
        target = pointee(kind)
        if is_handle(kind):
            return self.handle(target.removeprefix("llama_"))
        if kind == "*const c_char":
            return self.string(name)
        if target == "FILE":
            fopen = c.CDLL(None).fopen
            fopen.restype = c.c_void_p
            return fopen(self.string("path"), b"rb")
        if kind in self.host.abi.structs or is_params(kind):
            return self.struct(target or kind)
        if kind in OUT_OF_RANGE:
            return 4 if LENGTH.search(name) else 0
        return self.buffer if target else None


def pointee(kind):
    return kind.split(" ", 1)[1] if kind.startswith("*") else None


def is_handle(kind):
    return pointee(kind) in [f"llama_{name}" for name in HANDLES]


def is_params(kind):
    return (pointee(kind) or "").endswith("_params")


def spoilers(abi, members, buffers_are_null=False):
    """For each place, as a path of names, the bad values to put there."""
    members = [(name, abi.resolve(kind)) for name, kind in members]
    has_buffer = not buffers_are_null and any(pointee(kind) and not is_handle(kind) for _, kind in members)
    places = {}
    for name, kind in members:
        if kind in abi.structs or is_params(kind):
            fields = abi.structs[pointee(kind) or kind]
            inner = spoilers(abi, fields, buffers_are_null or "_params" in kind)
            places |= {(name, *path): values for path, values in inner.items()}
        if kind in OUT_OF_RANGE:
            is_length = has_buffer and LENGTH.search(name)
            places[name,] = [0, *(value for value in OUT_OF_RANGE[kind] if value < 0 or not is_length)]
        elif kind not in abi.structs:
            places[name,] = STRINGS if kind == "*const c_char" else [None]
    return places


def cases(abi, parameters):
    places, rng = spoilers(abi, parameters), random.Random(1)
    yield {}
    yield from ({place: value} for place, values in places.items() for value in values)
    for _ in range(COMBINATIONS if len(places) > 1 else 0):
        yield {place: rng.choice(values) for place, values in places.items() if rng.random() < 0.5}
    handles = [(name,) for name, kind in parameters if is_handle(abi.resolve(kind))]
    unbounded = spoilers(abi, parameters, buffers_are_null=True)
    if unbounded != places:
        largest = {place: None if None in values else max(values) for place, values in unbounded.items()}
        yield {place: value for place, value in largest.items() if place not in handles}


def call(host, symbol, changes):
    function, parameters, _ = host.abi.functions[symbol]
    objects = Objects(host, function)
    arguments = {name: objects.valid(name, host.abi.resolve(kind)) for name, kind in parameters}
    for (name, *field), value in sorted(changes.items(), key=lambda change: -len(change[0])):
        if field:
            setattr(arguments[name], *field, value)
        else:
            arguments[name] = value
    for name, kind in parameters:
        if is_params(kind) and arguments[name] is not None:
            arguments[name] = c.byref(arguments[name])
    assert host.take_errors() == []
    result = host.export(symbol)(*arguments.values())
    host.log_set(host.sink, None)
    errors = host.take_errors()

    if "context" in vars(objects) and function != "llama_free":
        assert len(host.generate(objects.context, 1)) == 1
        host.free(objects.context)
    if "model" in vars(objects) and function != "llama_model_free":
        host.model_free(objects.model)
    return result, errors


def check(host, symbol, changes):
    function, parameters, _ = host.abi.functions[symbol]
    result, errors = call(host, symbol, changes)
    assert len(errors) <= 1, errors
    # Callers print names without a check, so those are never NULL.
    if errors and isinstance(result, int | float) and not function.endswith("_name"):
        assert result <= 0 or result == ODD_FAILURES.get(function), (result, errors)
    # The source marks a parameter that is never read with an underscore.
    handles = [name for name, kind in parameters if is_handle(host.abi.resolve(kind)) and not name.startswith("_")]
    null_handle = any((name,) in changes for name in handles)
    assert errors or not null_handle or ACCEPTS_NULL.search(function), "a NULL handle was not reported"


def test_no_export_is_left_out(host):
    additions = {symbol for symbol in host.abi.functions if symbol.startswith("hearth_")}
    assert set(host.abi.functions) == set(host.abi.pinned) | additions


@pytest.mark.parametrize(
    ("host", "symbol"), [(name, symbol) for name, abi in ABIS.items() for symbol in abi.functions], indirect=["host"]
)
def test_export(host, symbol):
    for changes in cases(host.abi, host.abi.functions[symbol][1]):
        try:
            check(host, symbol, changes)
        except AssertionError as failure:
            failure.add_note(f"with {changes!r:.300}")
            raise
    host.export("hearth_setting_set")(b"HEARTH_DEVICE", None)
