"""Times loading a vocabulary and tokenizing 1 MB on our library and on upstream's, taking turns.

Run `make bench-tokenize`, or name some of upstream's vocabularies: `make bench-tokenize BENCH='llama-bpe qwen2'`.
"""

import argparse
import ctypes
import time

import peers
import text_api

SIZE = 1_000_000
ONE_OF_EACH_KIND = ["llama-spm", "gpt-2", "llama-bpe", "gemma-4", "bert-bge", "nomic-bert-moe"]


def sample_text():
    """Prose and code: upstream's own documentation."""
    pages = sorted(peers.upstream_source().rglob("*.md"))
    text = b"".join(page.read_bytes() for page in pages)[:SIZE]
    assert len(text) == SIZE
    return text


def measure(api, path, text):
    """Seconds to load and tokenize a first prompt, seconds to tokenize `text`, and its tokens."""
    tokens = (ctypes.c_int32 * (2 * len(text)))()
    start = time.perf_counter()
    with api.vocab(path) as vocab:
        vocab.tokenize(b"Why is the sky blue? Unquestionably.")
        ready = time.perf_counter()
        count = api.tokenize(vocab.handle, text, len(text), tokens, len(tokens), False, True)
        done = time.perf_counter()
    assert count > 0
    return ready - start, done - ready, tokens[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ONE_OF_EACH_KIND)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    text = sample_text()

    print("| Vocabulary | Load: ours | upstream | ratio | 1 MB: ours | upstream | ratio |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.names:
        path = peers.upstream_source() / "models" / f"ggml-vocab-{name}.gguf"
        ours, theirs = [], []
        for _ in range(arguments.rounds):
            ours.append(measure(text_api.ours(), path, text))
            theirs.append(measure(text_api.theirs(), path, text))
        assert ours[0][2] == theirs[0][2], f"{name}: the ids differ"
        cells = [name]
        for column in range(2):
            our_time, their_time = (min(run[column] for run in runs) for runs in (ours, theirs))
            cells += [f"{our_time * 1000:.0f} ms", f"{their_time * 1000:.0f} ms", f"{their_time / our_time:.1f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
