"""Measures CPU time and peak memory at a large usual size and at ten times that, and prints a table.

Fails if either grows more than 25 times: linear is 10, quadratic is 100, and CPU caches account for some of the gap.
"""

import ctypes as c
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

from exports import ABIS
from gguf_files import write_gguf
from host import MIB, SAMPLES, SPARSE_MODEL, Host, array, status

LIMIT = 25
TEXT = "The abab's 1111 Zebras, é 歪🎄\n\n".encode()


def tokenize(name, unit):
    def case(host, size):
        vocab, text = host.vocab(SAMPLES / f"vocabularies/{name}.gguf"), unit * (size // len(unit))
        return lambda: host.tokenize(vocab, text, len(text), None, 0, True, True)

    return case


def keys(host, size):
    path = write_gguf({f"key.{index}": index for index in range(size)} | {"tokenizer.ggml.model": "no_vocab"})
    return lambda: host.vocab(path)


def listing(host, size):
    path = write_gguf({f"key.{index}": index for index in range(size)} | {"tokenizer.ggml.model": "no_vocab"})
    model, room = host.model(path, vocab_only=True), c.create_string_buffer(16)
    return lambda: sum(host.model_meta_key_by_index(model, index, room, len(room)) for index in range(size))


def vocabulary(host, size):
    tokens = [f"▁{index:x}" for index in range(size)]
    path = write_gguf({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens})
    return lambda: host.vocab(path)


def layers(host, size):
    sizes = {"embedding_length": 32, "block_count": size, "context_length": 256, "attention.head_count": 1}
    sizes["attention.layer_norm_rms_epsilon"] = 1e-5
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_norm", "ffn_norm"]
    names = ["token_embd", "output_norm", *(f"blk.{layer}.{name}" for layer in range(size) for name in names)]
    path = write_gguf(
        {"general.architecture": "llama", "tokenizer.ggml.model": "no_vocab"}
        | {f"llama.{key}": value for key, value in sizes.items()},
        [(f"{name}.weight", 1 if "norm" in name else 32) for name in names],
    )
    return lambda: host.feed(host.context(host.model(path), n_ubatch=1), [1])


def grammar(text, accepted=lambda size: b""):
    def case(host, size):
        vocab, source, tokens = host.vocab(), text(size), [3 + byte for byte in accepted(size)]

        def work():
            sampler = host.sampler_init_grammar(vocab, source, b"root")
            for token in tokens:
                host.sampler_accept(sampler, token)

        return work

    return case


def waiting(host, size):
    patterns = array([rb"<call>", rb"[\s\S]*?(\{\s*\w+:)", rb"^[\s\S]*?(Zebras;)$"], c.c_char_p)
    sampler = host.sampler_init_grammar_lazy_patterns(host.vocab(), b'root ::= "a"', b"root", patterns, 3, None, 0)
    tokens = [3 + TEXT[index % len(TEXT)] for index in range(size)]

    def work():
        for token in tokens:
            host.sampler_accept(sampler, token)

    return work


def rules(size):
    return b"root ::= r0\n" + b"".join(b'r%d ::= "a" r%d | "b"\n' % (i, (i + 1) % size) for i in range(size))


def chat(host, size):
    messages = array([b"user", TEXT * 10, b"assistant", TEXT * 10] * (size // 2), c.c_char_p)
    return lambda: host.chat_apply_template(b"llama3", messages, size, True, None, 0)


def repetition(host, size):
    sampler = host.sampler_init_dry(host.vocab(), 1, 1.75, 2, size, None, 0)
    for index in range(size):
        host.sampler_accept(sampler, 5 + index % 3)
    context, chain = host.context(host.model()), host.chain(sampler, host.sampler_init_greedy())
    host.feed(context, [1])
    return lambda: host.sampler_sample(chain, context, -1)


def state(host, size):
    context = host.context(host.model(), n_ctx=size, n_batch=size, n_seq_max=2, kv_unified=True)
    host.feed(context, [5] * 256)
    memory, length = host.get_memory(context), host.state_seq_get_size(context, 0)
    piece = c.create_string_buffer(length)
    host.state_seq_get_data(context, piece, length, 0)
    # Decoding this many tokens would take quadratic time, as attention does.
    for _ in range(size // 256 - 1):
        host.state_seq_set_data(context, piece, length, 1)
        host.memory_seq_cp(memory, 1, 0, -1, -1)
    room = c.create_string_buffer(host.state_get_size(context))

    def work():
        host.memory_seq_add(memory, 0, -1, -1, 1)
        host.state_set_data(context, room, host.state_get_data(context, room, len(room)))

    return work


CASES = [
    *(
        (f"Tokenize text, {name}", "bytes", 400_000, tokenize(name, TEXT))
        for name in ["spm", "llama3", "wordpiece", "unigram"]
    ),
    *(
        (f"Tokenize one letter repeated, {name}", "bytes", 131_072, tokenize(name, b"Z"))
        for name in ["spm", "llama3", "wordpiece"]
    ),
    ("Load metadata", "keys", 10_000, keys),
    ("List metadata", "keys", 10_000, listing),
    ("Load a vocabulary", "tokens", 262_144, vocabulary),
    ("Load a model and decode", "layers", 100, layers),
    ("Parse a grammar", "rules", 10_000, grammar(rules)),
    ("Parse nested brackets", "levels", 10_000, grammar(lambda n: b"root ::= " + b"(" * n + b'"a"' + b")" * n)),
    (
        "Match nested output",
        "levels",
        10_000,
        grammar(lambda _: b'root ::= "[" root* "]"', lambda n: b"[" * n + b"]" * n),
    ),
    ("Wait for a trigger pattern", "tokens", 10_000, waiting),
    ("Format a chat", "messages", 10_000, chat),
    ("Sample with DRY", "tokens", 32_768, repetition),
    ("Shift, save and restore a cache", "tokens", 32_768, state),
]


def measure(index, size):
    host = Host(ABIS["v1"])
    work = CASES[index][3](host, size)
    c.CDLL(None).malloc_trim(0)
    # This restarts the peak.
    Path("/proc/self/clear_refs").write_text("5")
    resident, start = status("VmRSS"), time.process_time()
    work()
    seconds, memory = time.process_time() - start, status("VmHWM") - resident
    assert not host.errors, host.errors
    return seconds * 1e3, memory / MIB


def measure_twice(pool, index, size):
    """Other work only adds to the time, and the kernel's lazy count of pages only lowers the peak."""
    times, memories = zip(*(pool.apply(measure, [index, size]) for _ in range(2)), strict=True)
    return min(times), max(memories)


def threads_on_one_cpu():
    host, seconds = Host(ABIS["v1"]), []
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for threads in [1, 1, 16]:
        context, start = host.context(host.model(SPARSE_MODEL), threads), time.process_time()
        host.generate(context, 400)
        seconds.append(time.process_time() - start)
    return seconds[2] / seconds[1]


def main():
    print("| Work | Usual size | Time, ms | At 10x | Memory, MiB | At 10x |\n|---|---|---|---|---|---|")
    too_steep = []
    # A worker forked from the pool's thread would reuse its set-up's freed memory unseen: `malloc_trim` leaves the
    # top of a thread's heap resident.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for index, (name, unit, size, _) in enumerate(CASES):
            (ms, mib), (ms_10, mib_10) = (measure_twice(pool, index, n) for n in [size, 10 * size])
            print(f"| {name} | {size:,} {unit} | {ms:.1f} | {ms_10:.0f} | {mib:.0f} | {mib_10:.0f} |", flush=True)
            too_steep += [name] * (ms_10 > LIMIT * ms or mib_10 > LIMIT * max(mib, 1))
        print(f"On one CPU, asking for 16 threads takes {pool.apply(threads_on_one_cpu):.2f} times as long as for one.")
    assert not too_steep, too_steep


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
