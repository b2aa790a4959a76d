"""Inputs that have killed programs which embed llama.cpp. Each test names its public reports.

Two more reports need other means: struct layouts (yzma#287, LLamaSharp#1174) are compared with upstream's in
conformance/test_abi.py, and `make test-no-avx` runs on a CPU without AVX (LLamaSharp#1422, llama-cpp-python#839).
"""

import ctypes as c
import math
import os
import struct
from pathlib import Path

import pytest
from host import FAILED, MIB, SAMPLES, SPARSE_MODEL, array, cap_memory, on_threads, sample, status

FIRST_BYTE_TOKEN = 3


def test_a_batch_longer_than_n_batch(host):
    """node-llama-cpp#129"""
    context = host.context(host.model(), n_batch=8)
    assert host.feed(context, [1, 2]) == 0
    size = host.state_get_size(context)
    host.refused(host.feed(context, range(9)), -1, "n_batch is 8")
    assert (host.memory_seq_pos_max(host.get_memory(context), 0), host.state_get_size(context)) == (1, size)
    assert host.feed(context, range(8)) == 0


def test_extreme_context_sizes(host):
    """llama.cpp#28525, llama.cpp#24098"""
    model = host.model()
    for sizes in [{"n_batch": 0}, {"n_ctx": 1}]:
        assert host.feed(host.context(model, **sizes), [1]) == 0
    host.refused(host.context(model, n_batch=0, n_ubatch=0), None, "zero")
    host.refused(host.context(model, n_ctx=2**32 - 1), None, "4294967295")


def started(host):
    """A context with logits to sample, and its vocabulary."""
    model = host.model()
    context = host.context(model)
    assert host.feed(context, [1, 2]) == 0
    return context, host.model_get_vocab(model)


def test_top_k_leaves_nothing_that_the_grammar_allows(host):
    """llama-cpp-rs#1082"""
    context, vocab = started(host)
    grammar = host.sampler_init_grammar(vocab, b'root ::= "zqzq"', b"root")
    chain = host.chain(host.sampler_init_top_k(1), grammar, host.sampler_init_greedy())
    host.refused(host.sampler_sample(chain, context, -1), -1)
    host.sampler_free(host.sampler_chain_remove(chain, 0))
    assert host.sampler_sample(chain, context, -1) == FIRST_BYTE_TOKEN + ord("z")


def test_a_token_accepted_twice(host):
    """llama.cpp#16920"""
    context, vocab = started(host)
    chain = host.chain(host.sampler_init_grammar(vocab, b'root ::= "a"', b"root"), host.sampler_init_greedy())
    token = host.sampler_sample(chain, context, -1)
    assert host.text(vocab, array([token])) == b"a"
    host.refused(host.sampler_accept(chain, token), None, "grammar")
    host.sampler_reset(chain)
    assert host.sampler_sample(chain, context, -1) == token


def test_nested_and_recursive_grammars(host):
    """llama.cpp#18988, llama.cpp#26600, llama.cpp#3801"""
    context, vocab = started(host)

    def check():
        for rule in [b'("a"*)*', b"(" * 60_000 + b'"a"' + b")" * 60_000]:
            grammar = host.sampler_init_grammar(vocab, b"root ::= " + rule, b"root")
            chain = host.chain(grammar, host.sampler_init_greedy())
            assert grammar and host.text(vocab, array([host.sampler_sample(chain, context, -1)])) in [b"a", b""]
            host.sampler_free(chain)
        host.refused(host.sampler_init_grammar(vocab, b'root ::= root "a"', b"root"), None, "left")

    on_threads(check, stack=256 << 10)


@pytest.mark.parametrize("character", "Z\n 歪", ids=ascii)
def test_long_runs_of_one_character(host, character):
    """llama.cpp#27783, llama.cpp#14655, llama.cpp#26965. A quadratic tokenizer would meet the cap on time."""
    paths, text = sorted((SAMPLES / "vocabularies").iterdir()), (character * 131_072).encode()
    assert len(paths) > 50
    # These drop or rewrite part of any text.
    lossy = ["wordpiece", "unigram", "soprano", "mmbert"]

    def check():
        for path in paths:
            model = host.model(path, vocab_only=True)
            vocab = host.model_get_vocab(model)
            back = host.text(vocab, host.tokens(vocab, text), 4 * MIB)
            assert back == text or path.stem in lossy, path
            host.model_free(model)

    on_threads(check, stack=128 << 10)


def test_text_that_is_not_utf8(host):
    """llama.cpp#8691. conformance/test_vocab.py compares such ids with upstream's."""
    for path in (SAMPLES / "vocabularies").iterdir():
        vocab = host.vocab(path)
        for text in [b"\xe6\xad", b"\xff", b"a\0b"]:
            back = host.text(vocab, host.tokens(vocab, text))
            assert back == text or path.stem != "spm"


def test_characters_that_span_tokens(host):
    """LLamaSharp#265"""
    vocab, text, room = host.vocab(SAMPLES / "vocabularies/gpt-2.gguf"), "🎄歪 ZZZZ".encode(), c.create_string_buffer(9)
    pieces = []
    for token in host.tokens(vocab, text):
        length = host.token_to_piece(vocab, token, room, len(room), 0, False)
        pieces.append(room.raw[:length])
        assert host.token_to_piece(vocab, token, room, 1, 0, False) == (1 if length == 1 else -length)
    assert b"".join(pieces) == text and (pieces[0], pieces[-1]) == (b"\xf0", b"ZZZZ")


def test_ids_outside_the_vocabulary(host):
    """llama.cpp#22121, llama.cpp#12338"""
    (context, vocab), room = started(host), c.create_string_buffer(64)
    for token in [-1, host.vocab_n_tokens(vocab)]:
        host.refused(host.token_to_piece(vocab, token, room, len(room), 0, True), FAILED, str(token))
        host.refused(host.detokenize(vocab, array([5, token]), 2, room, len(room), False, True), FAILED, str(token))
        host.refused(host.feed(context, [token]), -1, str(token))
    assert host.feed(context, [5]) == 0


@pytest.mark.parametrize("mapped", [True, False])
def test_a_cut_model_file(host, mapped):
    """llama.cpp#6774"""
    whole = SPARSE_MODEL.read_bytes()
    for size, cause in [(0, "cut short"), (23, "cut short"), (len(whole) // 2, "tensor blk."), (-1, "tensor blk.")]:
        Path("cut.gguf").write_bytes(whole[:size])
        host.refused(host.model("cut.gguf", mapped), None, cause)


def test_huge_sizes_in_a_file(host):
    """llama.cpp#18674, llama.cpp#19856"""
    whole = sample("llama").read_bytes()
    # A tensor's name is followed by its rank, and a key by its type.
    dimension, length = (whole.index(name) + len(name) + 4 for name in [b"token_embd.weight", b"general.architecture"])
    cap_memory(4 * MIB)
    for offset, size, cause in [(dimension, 2**42 + 1, "token_embd"), (length, 2**63, "cut"), (8, 2**60, "limit")]:
        Path("huge.gguf").write_bytes(whole[:offset] + struct.pack("Q", size) + whole[offset + 8 :])
        for mapped in [True, False]:
            host.refused(host.model("huge.gguf", mapped), None, cause)


def test_every_pinned_function_resolves(host):
    """yzma#239"""
    assert len(host.abi.pinned) > 230
    assert [symbol for symbol in host.abi.pinned if not hasattr(host.library, symbol)] == []
    host.refused(host.model_init_from_user(None, None, None, host.params("model")), None, "does not support")


def test_file_names_beyond_ascii(host):
    """LLamaSharp#744"""
    for name in ["模型 é.gguf".encode(), b"\xff.gguf"]:
        Path(os.fsdecode(name)).write_bytes(sample("llama").read_bytes())
        assert host.feed(host.context(host.model(name)), [1]) == 0


def test_more_threads_than_cpus(host):
    """ollama#17916. No thread is started, so there is none to spin."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    model = host.model(SPARSE_MODEL)
    assert host.generate(host.context(model, threads=16)) == host.generate(host.context(model, threads=1))
    assert status("Threads") == 1 and host.n_threads(host.context(model, threads=0)) == 1


def test_simultaneous_requests(host):
    """llama-cpp-python#1995"""
    model = host.model(SPARSE_MODEL)
    first, second = host.context(model, threads=2), host.context(model, threads=2)
    serial = host.generate(first, 40)
    assert on_threads(lambda: host.generate(first, 40), lambda: host.generate(second, 40)) == [serial, serial]
    host.memory_clear(host.get_memory(first), False)
    jobs = [lambda: [host.feed(first, [7]) for _ in range(100)] for _ in range(2)]
    assert on_threads(*jobs) == [[0] * 100] * 2
    assert host.memory_seq_pos_max(host.get_memory(first), 0) == 199


def test_decoding_after_a_fork(host):
    """OpenBLAS#240, faiss#5206. suite/gpu/faults.rs has the GPU's side."""
    context = host.context(host.model(SPARSE_MODEL), threads=2)
    expected = host.generate(context)
    child = os.fork()
    assert host.generate(context) == expected
    host.free(context)
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_rounds_of_load_and_free(host):
    """llama.cpp#15954, llama-cpp-python#223. suite/gpu/faults.rs has the GPU's side."""
    Path("cut.gguf").write_bytes(SPARSE_MODEL.read_bytes()[:-1])
    cancel = c.CFUNCTYPE(c.c_bool, c.c_float, c.c_void_p)(lambda share, _: share < 0.5)

    def usage_after(rounds):
        for index in range(rounds):
            mapped = index % 2 == 0
            model = host.model(SPARSE_MODEL, mapped)
            context = host.context(model, threads=2)
            host.generate(context, 2)
            host.free(context)
            host.model_free(model)
            host.refused(host.model("cut.gguf", mapped), None, "cut short")
            cancelled = host.model(SPARSE_MODEL, mapped, progress_callback=c.cast(cancel, c.c_void_p))
            host.refused(cancelled, None, "cancelled")
        return status("VmRSS"), status("VmSize"), len(os.listdir("/proc/self/fd"))

    (resident, mapped, descriptors), after = usage_after(20), usage_after(200)
    # One leaked model is 2 MiB, and so is one thread's stack.
    assert after[0] - resident < MIB and after[1] - mapped < MIB and after[2] == descriptors, (resident, mapped, after)
    assert [name for name in Path("/proc/self/task").glob("*/comm") if name.read_text().startswith("hearth")] == []


def test_a_log_callback_silences_everything(host):
    """llama-cpp-python#478, llama-cpp-python#1874. Any output fails the test, as it does all the others."""
    context = host.context(host.model())
    host.generate(context)
    host.perf_context_print(context)
    host.refused(host.model("absent.gguf"), None, "absent.gguf")


def test_bert_and_an_unknown_architecture(host):
    """node-llama-cpp#211, yzma#193. conformance/test_architectures.py compares a real BERT's vectors."""
    model = host.model(sample("bert"))
    context = host.context(model, embeddings=True, pooling_type=1)
    assert host.feed(context, host.tokens(host.model_get_vocab(model), b"Hello world", special=True)) == 0
    vector = c.cast(host.get_embeddings_seq(context, 0), c.POINTER(c.c_float))[: host.model_n_embd(model)]
    assert all(map(math.isfinite, vector)) and len(set(vector)) > len(vector) / 2
    assert len(host.generate(host.context(host.model(sample("qwen35"))))) == 8

    Path("nope.gguf").write_bytes(sample("bert").read_bytes().replace(b"bert", b"nope", 1))
    host.refused(host.model("nope.gguf"), None, "'nope'")
