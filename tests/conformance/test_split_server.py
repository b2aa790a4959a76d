"""Upstream's llama-server, unchanged, on a sparse model that is split between the CPU and the test driver's GPU."""

import json
import statistics

import peers
import pytest
from libraries import Library
from test_server import serve

LAYERS = 12
STEPS = 8
PROMPTS = ["a warm hearth", "cold neurons"]
# More than the attention, predictors and caches take, and less than half of the 18 MiB of neurons on top of that.
BUDGET = 20 << 20


@pytest.fixture(scope="module")
def sparse_model(tmp_path_factory):
    """An F16 model whose profile lies beside it."""
    folder = tmp_path_factory.mktemp("split")
    peers.call("make", "-C", peers.ROOT, "test-driver")
    peers.call(peers.HEARTH, "synth", folder, "--layers", LAYERS, "--rank", 64, "--no-dense")
    return folder / "synthetic.powerinfer.gguf"


def logprobs(abi, model, gpu_layers):
    """The likeliest next tokens as each prompt grows, the two taking turns in slots of their own."""
    options = ["-ngl", gpu_layers, "-c", 256, "-b", 32, "-ub", 32, "-np", 2, "--kv-unified", "--fit", "off"]
    with serve(Library(abi, ours=True), model, *options) as server:
        prompts = [server.call("/tokenize", {"content": prompt})["tokens"] for prompt in PROMPTS]
        steps = []
        for step in range(STEPS):
            for slot, prompt in enumerate(prompts):
                # The continuation is fixed, so that a near tie cannot send the two runs different ways.
                tokens = prompt + list(range(330, 330 + step))
                # The server withholds probabilities after a token that is only part of a character.
                answer = server.complete(
                    tokens, 1, id_slot=slot, n_probs=20, cache_prompt=True, grammar="root ::= [a-z]+"
                )
                likeliest = answer["completion_probabilities"][0]["top_logprobs"]
                steps.append({choice["id"]: choice["logprob"] for choice in likeliest})
        return steps


def test_a_split_model_answers_as_on_the_cpu(abi, sparse_model, tmp_path, monkeypatch):
    on_cpu = logprobs(abi, sparse_model, 0)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(peers.ROOT / "target" / "test-driver"), prepend=":")
    monkeypatch.setenv("HEARTH_TEST_DRIVER_STATS", str(tmp_path / "stats.json"))
    monkeypatch.setenv("HEARTH_VRAM_BUDGET", str(BUDGET))
    monkeypatch.setenv("HEARTH_PLACEMENT", "fill")
    split = logprobs(abi, sparse_model, 99)

    gaps = []
    for one, other in zip(on_cpu, split, strict=True):
        shared = one.keys() & other.keys()
        assert len(shared) >= 15
        gaps += [abs(one[token] - other[token]) for token in shared]
    assert statistics.median(gaps) < 0.01

    stats = json.loads((tmp_path / "stats.json").read_text())
    assert 0.8 * BUDGET < stats["peak_bytes"] <= BUDGET
    # Only a split makes the host wait in every layer.
    assert stats["launches"] > stats["host_waits"] >= LAYERS * len(split)
