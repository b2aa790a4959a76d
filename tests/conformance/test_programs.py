"""llama.cpp's own programs of both versions, unchanged, on upstream's library and on ours.

Sampling is greedy and the texts must be equal: the prompts leave no near tie between the top two logits.
"""

import json
import re
import tempfile
from pathlib import Path

import peers
import pytest
from libraries import Library, both, distance

PROMPT = "The days of the week are Monday, Tuesday,"
QUESTION = "What is the capital of France?"
GREEDY = ["--temp", "0", "--top-k", "1", "-t", "2", "-c", "512"]


def test_simple(abi, model):
    def scenario(library, model):
        return library.tool("llama-simple", "-m", model, "-n", "10", PROMPT)[0]

    ours, theirs = both(abi, scenario, model)
    assert "Wednesday, Thursday" in theirs
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    ["", pytest.param("-ctk q8_0 -ctv q8_0 -fa on -ub 4", marks=pytest.mark.slow)],
    ids=["default", "quantized-cache"],
)
def test_completion(abi, model, options):
    def scenario(library, model, options):
        arguments = ["-m", model, "-p", PROMPT, "-n", "10", "-no-cnv", *GREEDY, *options.split()]
        return library.tool("llama-completion", *arguments)[0]

    ours, theirs = both(abi, scenario, model, options)
    assert "Wednesday, Thursday" in theirs
    assert ours == theirs


@pytest.mark.slow
def test_completion_resumes_from_a_session_file(abi, model):
    def scenario(library, model):
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["-m", model, "-p", PROMPT, "-n", "6", "-no-cnv", *GREEDY, "--prompt-cache", f"{folder}/s"]
            runs = [library.tool("llama-completion", *arguments, "-lv", "4") for _ in range(2)]
        return [(text, "loaded a session" in log) for text, log in runs]

    ours, theirs = both(abi, scenario, model)
    assert [resumed for _, resumed in theirs] == [False, True]
    assert ours == theirs


def test_cli(abi, model):
    def scenario(library, model):
        arguments = ["-m", model, "-p", QUESTION, "-n", "7", "--single-turn", "--simple-io", "--no-show-timings"]
        stdout, _ = library.tool("llama-cli", *arguments, *GREEDY)
        return stdout.split(QUESTION)[1].split()

    ours, theirs = both(abi, scenario, model)
    assert "Paris." in theirs
    assert ours == theirs


def test_bench(abi, model):
    def scenario(library, model):
        arguments = ["-m", model, "-p", "8", "-n", "2", "-d", "0,8", "-r", "2", "-t", "2", "--poll", "0", "-o", "json"]
        rows = json.loads(library.tool("llama-bench", *arguments)[0])
        assert all(row["avg_ts"] > 0 for row in rows)
        columns = ["model_size", "model_n_params", "n_prompt", "n_gen", "n_depth"]
        return [[row[column] for column in columns] for row in rows]

    ours, theirs = both(abi, scenario, model)
    assert len(theirs) == 4
    assert ours == theirs


def test_perplexity(abi, model):
    def scenario(library, model, text):
        arguments = ["-m", model, "-f", text, "-c", "64", "-b", "128", "--chunks", "2", "-t", "2"]
        log = "".join(library.tool("llama-perplexity", *arguments))
        return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])

    ours, theirs = both(abi, scenario, model, Path(__file__).with_name("passage.txt"))
    assert 2 < theirs < 100
    assert ours == pytest.approx(theirs, rel=0.005)


def test_batched(abi, model):
    def scenario(library, model):
        output = "".join(
            library.tool("llama-batched", "-m", model, "-p", PROMPT, "-n", "18", "-np", "3", "-kvu", *GREEDY)
        )
        return re.findall(r"sequence \d:\n\n(.*)", output)

    ours, theirs = both(abi, scenario, model)
    assert len(theirs) == 3
    assert ours == theirs


@pytest.mark.slow
def test_parallel(abi, model):
    def scenario(library, model):
        arguments = ["-m", model, "-np", "2", "-ns", "3", "-n", "4", "-pps", "-kvu", *GREEDY, "-c", "1024"]
        log = "".join(library.tool("llama-parallel", *arguments))
        return re.findall(r"Input: +(.*)\n.*Response: (.*)", log)

    ours, theirs = both(abi, scenario, model)
    assert len(theirs) == 3
    assert ours == theirs


@pytest.mark.parametrize(
    "pooling", ["mean", *(pytest.param(p, marks=pytest.mark.slow) for p in ["last", "cls", "none"])]
)
def test_embedding(abi, model, pooling):
    def scenario(library, model, pooling):
        arguments = ["-m", model, "-p", f"{PROMPT}\n{QUESTION}", "--pooling", pooling, "-t", "2", "-c", "512"]
        return json.loads(library.tool("llama-embedding", *arguments, "--embd-output-format", "array")[0])

    ours, theirs = both(abi, scenario, model, pooling)
    assert distance(ours, theirs) < 0.01


def test_speculative_simple(abi, model):
    def scenario(library, model):
        drafting = ["-md", model, "--spec-type", "draft-simple", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0"]
        text, log = library.tool("llama-speculative-simple", "-m", model, *drafting, "-p", PROMPT, "-n", "8", *GREEDY)
        return text, int(re.search(r"n_accept += (\d+)", text + log)[1])

    ours, theirs = both(abi, scenario, model)
    assert "Wednesday" in theirs[0] and theirs[1] > 0
    assert ours == theirs


def test_save_load_state(model):
    def scenario(library, model):
        # It compares the texts from the original and the restored states itself, and writes to its folder.
        with tempfile.TemporaryDirectory() as folder:
            return library.tool("llama-save-load-state", "-m", model, "-p", PROMPT, "-n", "4", *GREEDY, cwd=folder)[0]

    ours, theirs = both("b9222", scenario, model)
    assert ours == theirs


@pytest.mark.parametrize("ours", [False, True], ids=["upstream", "hearth"])
class TestUpstreamsOwnTests:
    @pytest.mark.parametrize("name", ["test-autorelease", "test-model-load-cancel"])
    def test_loading(self, model, ours, name):
        _, log = Library("1.0", ours).tool(name, model)
        assert "error" not in log

    def test_thread_safety(self, model, ours):
        arguments = ["-m", model, "-p", PROMPT, "-n", "4", "-np", "2", *GREEDY, "-t", "1"]
        log = "".join(Library("1.0", ours).tool("test-thread-safety", *arguments))
        assert log.count("Wednesday, Thursday") == 4


def test_completion_runs_a_powerinfer_file(abi):
    model = peers.ROOT / "tests/fixtures/llama.powerinfer.gguf"
    _, log = Library(abi, ours=True).tool(
        "llama-completion", "-m", model, "-p", "ab", "-n", "5", "--ignore-eos", *GREEDY
    )
    assert re.search(r" eval time = .* / +4 runs", log)
