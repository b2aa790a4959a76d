"""Speculative decoding: heads for multi-token prediction, and ordinary drafts for a recurrent model."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generated
import mtp_models
import peers
import pytest
from libraries import Library, compile_program
from test_architectures import assert_same
from test_server import serve

CLIENT = Path(__file__).with_name("clients") / "mtp.py"
OURS = Library("1.0", ours=True)
# The first takes several batches.
PROMPTS = ["The quick brown fox jumps over the lazy dog, twice.", "Once upon a time"]
LENGTH = 40
SERVER = ["-c", "512", "-np", "2", "-b", "32", "-ub", "16", "-t", "1"]
DRAFTING = ["--spec-draft-n-max", "3", "--spec-draft-p-min", "0"]
MTP = [*DRAFTING, "--spec-type", "draft-mtp"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = mtp_models.generate(tmp_path_factory.mktemp("mtp"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def drafted(folder):
    """Our results and upstream's."""
    paths = [folder / f"{arch}.gguf" for arch in mtp_models.SERVED]
    return [Library("1.0", ours).client(CLIENT, "drafting", *paths) for ours in (True, False)]


@pytest.mark.parametrize("arch", mtp_models.SERVED)
def test_hidden_states_and_drafts_match_upstream(drafted, arch):
    assert_same(arch, *(results[arch] for results in drafted), median=1e-4, worst=3e-4)


@pytest.mark.parametrize("arch", ["qwen35", "qwen35moe"])
def test_hidden_states_and_drafts_match_b9222(folder, arch, tmp_path):
    theirs = Library("b9222", ours=False)
    flags = ["-Wall", "-Werror", *theirs.includes, f"-Wl,-rpath,{theirs.path.parent}"]
    program = compile_program(tmp_path / "run", *flags, CLIENT.with_name("pre_norm.cpp"), theirs.path, compiler="c++")
    results = [json.loads(Library("b9222", ours).run(program, folder / f"{arch}.gguf")[0]) for ours in (True, False)]
    assert_same(arch, *results, median=1e-4, worst=3e-4)


def test_an_assistant_follows_its_target_as_under_upstream(folder):
    target = folder / "gemma4-dense.gguf"
    results = [Library("1.0", ours).client(CLIENT, "assisting", target)[target.stem] for ours in (True, False)]
    assert_same("assistant", *results)


def generation(library, model, *options, logged=""):
    """The tokens of each prompt alone and of both at once, then how many drafts the former made and had accepted."""
    with serve(library, model, *SERVER, *options) as server:

        def complete(prompt):
            return server.complete(prompt, LENGTH, ignore_eos=True, return_tokens=True)

        alone = list(map(complete, PROMPTS))
        with ThreadPoolExecutor(2) as clients:
            tokens = [answer["tokens"] for answer in [*alone, *clients.map(complete, PROMPTS)]]
        assert logged in server.log() and not re.search(r" E .*Hearth does not support", server.log())
    assert all(len(each) == LENGTH for each in tokens)
    return tokens, *(sum(it["timings"].get(key, 0) for it in alone) for key in ["draft_n", "draft_n_accepted"])


def assert_speculation_keeps_the_text(abi, model, *options):
    """Also that drafts are accepted and rejected, each as often as on upstream's library."""
    ours = Library(abi, ours=True)
    tokens, drafts, accepted = generation(ours, model, *options)
    print(model.stem, f"{accepted} of {drafts} drafts accepted")
    assert (tokens, 0, 0) == generation(ours, model)
    assert 0 < accepted < drafts
    their_tokens, *their_counts = generation(Library(abi, ours=False), model, *options)
    # With both prompts at once, b9222's own library does not keep the text.
    assert tokens[: len(PROMPTS)] == their_tokens[: len(PROMPTS)]
    # Upstream cannot roll Qwen3-Next back, so there the server restores checkpoints, and drafts in other steps.
    assert [drafts, accepted] == their_counts or model.stem == "qwen3next"


def quick_for(quick, architectures):
    return [pytest.param(arch, marks=[] if arch in quick else [pytest.mark.slow]) for arch in architectures]


@pytest.mark.parametrize("arch", quick_for(["qwen35", "deepseek2"], mtp_models.SERVED))
def test_the_server_drafts_with_the_head(folder, arch):
    assert_speculation_keeps_the_text("1.0", folder / f"{arch}.gguf", *MTP)


@pytest.mark.parametrize("arch", quick_for(["qwen35"], ["qwen35", "qwen35moe"]))
def test_the_server_of_b9222_drafts_with_the_head(folder, arch):
    assert_speculation_keeps_the_text("b9222", folder / f"{arch}.gguf", *MTP)


def test_the_server_drafts_with_an_assistant(folder):
    target, options = folder / "gemma4-dense.gguf", [*MTP, "-md", folder / "assistant.gguf"]
    tokens, *counts = generation(OURS, target, *options)
    assert (tokens, 0, 0) == generation(OURS, target)
    assert counts[0] > 0 and counts == list(generation(Library("1.0", ours=False), target, *options)[1:])


def test_the_head_may_have_its_own_file(folder):
    head = mtp_models.head_alone(folder / "qwen35.gguf", folder / "head.gguf")
    assert_speculation_keeps_the_text("1.0", folder / "qwen35.gguf", *MTP, "-md", head)


@pytest.mark.parametrize(("version", "arch"), [("1.0", "qwen35"), ("1.0", "nemotron_h_moe"), ("b9222", "qwen35")])
def test_an_ordinary_draft_for_a_recurrent_model(folder, version, arch):
    draft = mtp_models.rough_copy(folder / f"{arch}.gguf", folder / "draft.gguf")
    options = [*DRAFTING, "--spec-type", "draft-simple", "-md", draft]
    assert_speculation_keeps_the_text(version, folder / f"{arch}.gguf", *options)


def test_a_head_drafts_for_a_model_whose_experts_stay_on_disk(folder, monkeypatch):
    model = folder / "deepseek2.gguf"
    expected = generation(OURS, model, *MTP)
    # The ordinary layer's experts are 40% of the file.
    monkeypatch.setenv("HEARTH_RAM_BUDGET", str(model.stat().st_size * 3 // 4))
    assert generation(OURS, model, *MTP, "-lv", "4", logged="FFN weights are read from disk") == expected


def assert_fails(outcome, failure, reason):
    result, errors = outcome
    assert result == failure and len(errors) == 1 and reason in errors[0], outcome


def test_what_cannot_draft_is_refused_by_name(folder):
    whole = folder / "qwen35.gguf"
    reasons = {
        folder / "qwen35-dense.gguf": "this qwen35 model has no layers for multi-token prediction",
        folder / "mimo2.gguf": "not supported for the architecture 'mimo2'",
        generated.vary(whole, folder / "two.gguf", {"nextn_predict_layers": 2}, {}): "2 layers",
        generated.vary(whole, folder / "cut.gguf", {}, {"blk.2.nextn.hnorm.weight": None}): "hnorm.weight is missing",
        generated.vary(whole, folder / "more.gguf", {}, {"blk.2.nextn.odd.weight": [8]}): "odd.weight is not supported",
    }
    results = OURS.client(CLIENT, "creating", *reasons, mtp_models.head_alone(whole, folder / "head.gguf"))
    for path, reason in reasons.items():
        assert results[path.stem]["default"] == [True, []]
        assert_fails(results[path.stem]["mtp"], False, reason)
    for outcome in OURS.client(CLIENT, "creating", folder / "assistant.gguf")["assistant"].values():
        assert_fails(outcome, False, "an assistant needs ctx_other")
    assert results["head"]["mtp"] == [True, []]
    assert_fails(results["head"]["default"], False, "only a head")


def test_bad_calls_fail_with_one_line_and_probes_with_none(folder):
    results = OURS.client(CLIENT, "misusing", folder / "qwen35.gguf")["qwen35"]
    for probe in ["state for a target", "device rows", "state source"]:
        assert results.pop(probe) == [False, []]
    assert_fails(results.pop("missing state"), -1, "token 1 lacks the hidden state")
    reasons = {
        "unknown type": "2 is not a llama_context_type",
        "no decode": "made no hidden states",
        "second state": "already has a hidden state",
        "short state": "has 255 values",
        "no such entry": "no entry 2",
        "not asked for": "made no hidden states",
        "masked out": "did not ask for output",
        "past the end": "no token 2",
        "negative": "no token -1",
    }
    assert set(results) == set(reasons)
    for name, reason in reasons.items():
        assert_fails(results[name], False, reason)


def test_inspect_says_that_drafting_stays_on_the_cpu(folder):
    def notes(name):
        report = json.loads(subprocess.check_output([peers.HEARTH, "inspect", "--json", folder / f"{name}.gguf"]))
        assert report["runs"], report["notes"]
        return " ".join(report["notes"])

    assert all("multi-token prediction stays on the CPU" in notes(arch) for arch in mtp_models.SERVED)
    assert "only drafts" in notes("assistant") and "multi-token" not in notes("gemma4-dense")
