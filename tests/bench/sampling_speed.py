"""Times sampling, with and without a JSON grammar, against llama.cpp built for this CPU.

Each side runs in a process of its own, in turns, and is judged by its best round.
"""

import json
import sys
import time
from ctypes import byref
from pathlib import Path

import numpy as np
import peers
from libraries import Library
from sampling import Array, Llama, candidates

ROUNDS = 3
VOCABS = ["llama-spm", "llama-bpe"]
RECORD = {"name": "Zoë Müller", "born": 1984, "tags": ["hiking", "写真"], "note": "Likes long walks.", "paid": True}
DOCUMENT = json.dumps({"people": [RECORD], "next": None}, ensure_ascii=False)
DEFAULT_CHAIN = [["top_k", 40], ["top_p", 0.95, 0], ["min_p", 0.05, 0], ["temp_ext", 0.8, 0, 1], ["dist", 1]]


def seconds_per_token(llama, make, ids_for):
    """Making a sampler, and applying it and accepting for each token of the document. Refills are not timed."""
    tokens = llama.tokenize(DOCUMENT)
    logits = np.random.default_rng(1).normal(0, 3, llama.n_vocab)
    started = time.perf_counter()
    sampler = make()
    total = time.perf_counter() - started
    for token in tokens:
        ids = ids_for(token)
        rows = candidates(ids, logits[ids])
        array = byref(Array(rows.ctypes.data, len(rows), -1, False))
        started = time.perf_counter()
        llama.apply_to_array(sampler, array)
        llama.accept(sampler, token)
        total += time.perf_counter() - started
    llama.free(sampler)
    return total / len(tokens)


def measure(path, model):
    llama = Llama(path, "1.0", model)
    # SentencePiece puts a space before the document.
    text = (peers.upstream_source() / "grammars/json.gbnf").read_text() + '\nroot ::= " "? object\n'
    everything = np.arange(llama.n_vocab)
    cases = {
        "JSON grammar, first in the process": (lambda: llama.grammar(text), lambda _: everything),
        "JSON grammar, later ones": (lambda: llama.grammar(text), lambda _: everything),
        "JSON grammar, one candidate": (lambda: llama.grammar(text), lambda token: [token]),
        "default chain": (lambda: llama.chain(*DEFAULT_CHAIN), lambda _: everything),
    }
    json.dump({name: seconds_per_token(llama, *case) for name, case in cases.items()}, sys.stdout)


def compare(vocab):
    model = peers.upstream_source() / "models" / f"ggml-vocab-{vocab}.gguf"
    rounds = {Library("1.0", ours): [] for ours in [True, False]}
    for _ in range(ROUNDS):
        for library, results in rounds.items():
            stdout, _ = library.run(sys.executable, Path(__file__), library.path, model, launch=False)
            results.append(json.loads(stdout))
    for name in next(iter(rounds.values()))[0]:
        ours, theirs = (min(result[name] for result in results) * 1e6 for results in rounds.values())
        print(f"{vocab:10} {name:36} {ours:10.1f} {theirs:10.1f} {theirs / ours:7.1f}x")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(*sys.argv[1:])
    else:
        print(f"{'microseconds per token':47} {'Hearth':>10} {'llama.cpp':>10}")
        for name in VOCABS:
            compare(name)
