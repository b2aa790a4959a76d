"""llama-cpp-python, unchanged: its high-level classes, and through its raw bindings the rest of llama.h."""

import tempfile
from pathlib import Path

import peers
import pytest
from libraries import both, distance

CLIENTS = Path(__file__).with_name("clients")
API_SCENARIOS = ["model_queries", "context_sizes", "decode_codes", "memory_operations", "sequence_state"]
API_SCENARIOS += ["embedding_input", "adapters", "load_modes", "sources", "overrides", "progress", "non_causal"]


@pytest.fixture(scope="module")
def application(model):
    def scenario(library, script, model):
        return library.client(script, model)

    return both("1.0", scenario, CLIENTS / "binding.py", model)


@pytest.fixture(scope="module")
def api(model, lora):
    def scenario(library, script, model, lora):
        with tempfile.TemporaryDirectory() as folder:
            peers.call(library.programs / "llama-gguf-split", "--split-max-tensors", "128", model, f"{folder}/part")
            return library.client(script, model, lora, min(Path(folder).iterdir()))

    ours, theirs = both("1.0", scenario, CLIENTS / "api.py", model, lora)
    assert list(theirs) == API_SCENARIOS
    return ours, theirs


@pytest.mark.parametrize(
    ("feature", "word"), [("completion", "Wednesday"), ("chat", "Paris"), ("grammar", "Paris!"), ("state", "day")]
)
def test_text(application, feature, word):
    ours, theirs = application
    assert word in theirs[feature]
    assert ours[feature] == theirs[feature]


def test_embeddings(application):
    ours, theirs = application
    assert distance(ours["embeddings"], theirs["embeddings"]) < 0.01


@pytest.mark.parametrize("name", API_SCENARIOS)
def test_api(api, name):
    ours, theirs = (results[name] for results in api)
    assert ours["exact"] == theirs["exact"]
    distances = [distance(*rows) for rows in zip(ours["logits"], theirs["logits"], strict=True)]
    assert all(value < 0.01 for value in distances), distances
