"""Gives the same sampling cases to our library and to upstream's, each in a process of its own."""

import json
import sys
from pathlib import Path

import peers
from libraries import both

CLIENTS = Path(__file__).parent / "clients"


def vocabulary(name):
    return peers.upstream_source() / "models" / f"ggml-vocab-{name}.gguf"


def traces(library, client, binding, model, cases):
    command = [sys.executable, client, library.path, library.abi, model]
    stdout, _ = library.run(*command, stdin=cases, launch=False, env={"PYTHONPATH": str(binding.parent)})
    return json.loads(stdout)


def run_cases(abi, client, vocab, cases):
    """Each case with our trace and upstream's."""
    ours, theirs = both(abi, traces, CLIENTS / client, CLIENTS / "sampling.py", vocabulary(vocab), json.dumps(cases))
    return list(zip(cases, ours, theirs, strict=True))


def assert_same(results):
    assert results
    failures = []
    for case, ours, theirs in results:
        if ours != theirs:
            steps = enumerate(zip(ours or [], theirs or [], strict=False))
            first = next(((step, *pair) for step, pair in steps if pair[0] != pair[1]), (bool(ours), bool(theirs)))
            failures.append(f"{case}\n  step, ours, upstream's: {first}")
    assert not failures, f"{len(failures)} of {len(results)} cases differ:\n" + "\n".join(failures[:8])
