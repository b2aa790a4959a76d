"""What a panic guard cannot catch: the order of frees, exit, fork, small stacks and failed allocation."""

import ctypes as c
import itertools
import mmap
import os
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from host import FAILED, MIB, SPARSE_MODEL, array, cap_memory, on_threads, sample


def test_freeing_in_any_order(host):
    for order in itertools.permutations(range(5)):
        model = host.model()
        context, adapter = host.context(model), host.adapter_lora_init(model, bytes(sample("lora")))
        assert host.set_adapters_lora(context, array([adapter], c.c_void_p), 1, array([1], c.c_float)) == 0
        grammar = host.sampler_init_grammar(host.model_get_vocab(model), b'root ::= "a"+', b"root")
        expected = host.generate(context, 1)
        frees = [(host.free, context), (host.sampler_free, grammar), (host.model_free, model)]
        frees += [(host.adapter_lora_free, adapter), (host.backend_free,)]
        for step, index in enumerate(order):
            frees[index][0](*frees[index][1:])
            if 0 in order[step + 1 :]:
                assert host.generate(context, 1) == expected
            if 1 in order[step + 1 :]:
                host.sampler_accept(grammar, 3 + ord("a"))


BUSY_HOST = """
import ctypes, _ctypes, sys, threading, time
from exports import ABIS
from host import SPARSE_MODEL, Host
host = Host(ABIS[sys.argv[1]])
model = host.model(SPARSE_MODEL)
idle, busy = (host.context(model, threads=2, n_ctx=4096) for _ in range(2))
host.generate(idle)
threading.Thread(target=host.feed, args=[busy, [5] * 2000], daemon=True).start()
time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "ending", ["sys.exit(7)", "ctypes.CDLL(None).exit(7)", "_ctypes.dlclose(host.library._handle); sys.exit(7)"]
)
def test_exit_with_live_objects_during_a_decode(host, ending):
    command = [sys.executable, "-c", BUSY_HOST + ending, host.abi.name]
    assert subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode == 7


def test_a_fork_while_another_thread_decodes(host):
    """The child's copy of that context is half-way through a step for ever. Its model is as good as before."""
    model = host.model(SPARSE_MODEL)
    context, inside, forked = host.context(model, threads=2), threading.Event(), threading.Event()
    pause = c.CFUNCTYPE(c.c_bool, c.c_void_p)(lambda _: inside.set() or not forked.wait())
    host.set_abort_callback(context, pause, None)

    def fork():
        inside.wait()
        child = os.fork()
        if child == 0:
            try:
                signal.alarm(30)
                host.refused(host.feed(context, [1]), -1, "fork")
                host.generate(host.context(model, threads=2))
                os._exit(0)
            finally:
                os._exit(1)
        forked.set()
        return os.waitpid(child, 0)[1]

    assert on_threads(lambda: host.feed(context, [1, 2]), fork) == [0, 0]


def test_everything_on_a_small_stack(host):
    """128 KiB is musl's default."""

    def work():
        assert host.model_quantize(bytes(SPARSE_MODEL), b"q8.gguf", c.byref(host.params("model_quantize"))) == 0
        for path in [SPARSE_MODEL, "q8.gguf", sample("qwen35")]:
            model = host.model(path, check_tensors=True)
            context = host.context(model)
            host.generate(context)
            assert host.feed(context, range(100)) == 0 and host.state_save_file(context, b"state", None, 0)
            assert host.state_load_file(context, b"state", None, 0, c.byref(c.c_size_t()))
        patterns = array([b"(" * 16 + b"a|b" + b")+" * 16], c.c_char_p)
        vocab = host.model_get_vocab(model)
        chain = host.sampler_init_grammar_lazy_patterns(vocab, b"root ::= .*", b"root", patterns, 1, None, 0)
        for _ in range(32):
            chain = host.chain(chain)
        host.sampler_chain_add(chain, host.sampler_init_greedy())
        assert host.sampler_sample(host.sampler_clone(chain), context, -1) >= 0
        host.sampler_free(chain)

    on_threads(work, stack=128 << 10)


def sparse_file(name, start, size):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size)
    return name


def test_large_input_with_little_memory(host):
    """Each call is given 128 MiB of input, or asks for more than that, when 48 MiB are left."""
    size, model = 128 * MIB, host.model(SPARSE_MODEL)
    vocab, context = host.model_get_vocab(model), host.context(model, n_ctx=1 << 16, n_batch=1 << 16)
    zeros, text = (c.c_char * size).from_buffer(mmap.mmap(-1, size)), b"ab " * (size // 3)
    every_output = host.batch_init(1 << 16, 0, 1)
    every_output.n_tokens, every_output.pos, every_output.n_seq_id = 1 << 16, None, None
    c.memset(every_output.logits, 1, 1 << 16)
    words = array([b"a"], c.c_char_p)
    cap_memory(48 * MIB)

    host.refused(host.context(model, n_ctx=1 << 25), None, "allocate")
    host.refused(host.decode(context, every_output), -3)
    host.refused(host.batch_init(1 << 25, 0, 1).token, None, "memory")
    host.refused(host.batch_init(1 << 25, 0, 1 << 20).token, None, "cannot hold")
    host.refused(host.tokenize(vocab, text, len(text), None, 0, False, False), FAILED, "memory")
    host.refused(host.detokenize(vocab, zeros, size // 4, None, 0, False, True), FAILED, "memory")
    host.refused(host.chat_apply_template(None, array([b"user", text], c.c_char_p), 1, True, None, 0), -1, "memory")
    host.refused(host.sampler_init_logit_bias(0, size // 8, zeros), None, "limit")
    host.refused(host.sampler_init_grammar(vocab, text, b"root"), None)
    lazy = host.sampler_init_grammar_lazy_patterns
    host.refused(lazy(vocab, b'root ::= "a"', b"root", words, 1, zeros, size // 4), None, "limit")
    host.refused(lazy(vocab, b'root ::= "a"', b"root", array([text], c.c_char_p), 1, None, 0), None)
    # An error that quoted these would be as large as they are.
    host.refused(host.model(text), None)
    host.refused(host.sampler_init_grammar(vocab, b'root ::= "a"', text), None)
    host.refused(host.chat_apply_template(text, None, 0, True, None, 0), -1)
    host.refused(host.export("hearth_setting_set")(text, None), False)
    host.refused(host.export("hearth_setting_set")(b"HEARTH_DEVICE", text), False)
    assert host.feed(context, [1]) == 0
    host.batch_free(every_output)


def test_large_files_with_little_memory(host):
    """Each file can be mapped, but there is no room for a copy."""
    size, context = 128 * MIB, host.context(host.model())
    state = sparse_file(b"state", b"HRTF" + struct.pack("II", 1, size // 4), size + 12)
    one_key = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"
    values = [struct.pack("<IQ", 8, size), struct.pack("<IIQ", 9, 0, size), struct.pack("<IIQ", 9, 8, size // 8)]
    cap_memory(size + 48 * MIB)

    count = c.byref(c.c_size_t())
    host.refused(host.state_load_file(context, state, array([0]), 1, count), False)
    host.refused(host.state_seq_load_file(context, state, 0, None, 0, count), 0, "memory")
    for value in values:
        host.refused(host.model(sparse_file("big.gguf", one_key + value, size + 100)), None, "memory")


def test_paths_that_would_block(host):
    os.mkfifo("pipe")
    model = host.model()
    host.refused(host.model("pipe"), None, "not a regular file")
    host.refused(host.adapter_lora_init(model, b"pipe"), None, "not a regular file")
    host.refused(host.state_load_file(host.context(model), b"pipe", None, 0, c.byref(c.c_size_t())), False, "regular")
    host.refused(host.model_quantize(b"pipe", b"out", c.byref(host.params("model_quantize"))), 1, "regular")
