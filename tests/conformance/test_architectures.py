"""Every architecture against upstream's logits, and the sparse ones against the forward pass that defines them."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import peers
import pytest
import synth
from libraries import Library

TOOLS = peers.ROOT / "tests" / "tools"
SEEDS = [int(seed) for seed in os.environ.get("HEARTH_TEST_SEEDS", "1").split()]
DENSE = ["arcee", "falcon", "gemma3", "gemma4", "gpt2", "llama", "nemotron", "phi3", "qwen2", "qwen3", "qwen35"]
EXPERTS = ["gpt-oss", "llama", "qwen35moe", "qwen3moe", "smallthinker"]
# The generated models' windows are 32 tokens wide.
TOKENS = np.random.default_rng(1).integers(0, 128, 64).tolist()
WAYS = ["token_by_token", "batched", "restored", "moved"]
YARN = {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 64}

JOBS = {
    name: {"model": name, "ways": WAYS + ([] if "qwen35" in name else ["shifted"])}
    for name in [f"{arch}-dense" for arch in DENSE] + [f"{arch}-moe" for arch in [*EXPERTS, "gemma4"]]
}
# As generated, they use all of their experts.
JOBS |= {
    f"{arch}-one-expert": {"model": f"{arch}-moe", "overrides": {f"{arch}.expert_used_count": 1}} for arch in EXPERTS
}
JOBS |= {
    "linear-rope": {"model": "llama-dense", "context": {"rope_freq_scale": 0.5, "rope_freq_base": 500.0}},
    "yarn": {"model": "llama-dense", "context": YARN, "ways": ["batched", "token_by_token"]},
    "yarn-with-windows": {"model": "gpt-oss-moe", "context": YARN},
    "yarn-beside-unscaled-windows": {"model": "gemma3-dense", "context": YARN},
    "long-rope": {"model": "phi3-dense", "context": {"n_ctx": 1024}},
    "not-causal": {"model": "gemma4-dense", "context": {"attention_type": 1}},
    # Its window is 4096 whatever the file says.
    "smallthinker-past-its-window": {"model": "smallthinker-moe", "tokens": TOKENS * 80, "last": 32},
}


def results(library, jobs, folder):
    path = folder / "jobs.json"
    path.write_text(json.dumps(jobs))
    return library.client(Path(__file__).parent / "clients" / "forward.py", path)


def median_error(ours, theirs):
    ours, theirs = np.array(ours), np.array(theirs)
    assert ours.shape == theirs.shape and np.isfinite(ours).all()
    return np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))


def assert_same(name, ours, theirs, bound):
    errors = {way: median_error(ours[way], theirs[way]) for way in theirs}
    print(name, " ".join(f"{way} {error:.1e}" for way, error in errors.items()))
    assert errors and max(errors.values()) <= bound, errors


def add_gemma4_experts(dense, path, seed):
    """Upstream generates no Gemma 4 with experts, though it runs one."""
    source, random = synth.Gguf(dense), np.random.default_rng(seed)
    width, neurons, experts = source.val("gemma4.embedding_length"), 64, 4
    shapes = {f"{name}.weight": [width] for name in ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]} | {
        "ffn_gate_inp.scale": [width],
        "ffn_gate_inp.weight": [experts, width],
        "ffn_gate_up_exps.weight": [experts, 2 * neurons, width],
        "ffn_down_exps.weight": [experts, width, neurons],
        "ffn_down_exps.scale": [experts],
    }
    tensors = {name: source[name] for name in source.info}
    for layer in range(source.val("gemma4.block_count")):
        tensors |= {f"blk.{layer}.{name}": random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    sizes = {"expert_count": experts, "expert_used_count": 2, "expert_feed_forward_length": neurons}
    keys = source.kv | {f"gemma4.{key}": (synth.U32, size) for key, size in sizes.items()}
    synth.write_gguf(path, b"GGUF", keys, [(n, t.shape, synth.F32, lambda t=t: t) for n, t in tensors.items()])


def quantize_experts(source, target):
    """Gives the experts the MXFP4 weights that upstream makes of them, and leaves the other tensors as they are."""
    Library("1.0", ours=False).tool("llama-quantize", source, target.with_suffix(".all"), "mxfp4_moe", 1)
    plain, quantized = synth.Gguf(source), synth.Gguf(target.with_suffix(".all"))
    tensors = [(quantized if name.endswith("_exps.weight") else plain).entry(name) for name in plain.info]
    synth.write_gguf(target, b"GGUF", plain.kv, tensors)


@pytest.fixture(scope="module", params=SEEDS)
def folder(request, tmp_path_factory):
    """Upstream's own generated models, rescaled so that attention matters."""
    folder = tmp_path_factory.mktemp("architectures")
    pattern = f"^({'|'.join(DENSE + EXPERTS)})$"
    Library("1.0", ours=False).tool("test-llama-archs", "-s", request.param, "-a", pattern, "-o", folder)
    add_gemma4_experts(folder / "gemma4-dense.gguf", folder / "gemma4-moe.gguf", request.param)
    peers.call(sys.executable, TOOLS / "sharpen.py", *folder.glob("*.gguf"))
    return folder


@pytest.fixture(scope="module")
def generated(folder):
    """Our results and upstream's."""
    jobs = {
        name: {"tokens": TOKENS, "ways": ["batched"], **job, "model": str(folder / f"{job['model']}.gguf")}
        for name, job in JOBS.items()
    }
    return [results(Library("1.0", ours), jobs, folder) for ours in (True, False)]


@pytest.mark.parametrize("name", JOBS)
def test_generated_models(generated, name):
    ours, theirs = generated
    assert_same(name, ours[name], theirs[name], 5e-3)


@pytest.mark.parametrize("kind", ["f32", "mxfp4"])
@pytest.mark.parametrize("arch", ["llama", "qwen3moe", "gpt-oss", "smallthinker"])
def test_experts_on_both_sides_of_the_test_driver(folder, arch, kind, tmp_path, monkeypatch):
    model = folder / f"{arch}-moe.gguf"
    if kind == "mxfp4":
        source, model = model, tmp_path / "mxfp4.gguf"
        quantize_experts(source, model)
    stacks = [info[:2] for name, info in synth.Gguf(model).info.items() if name.endswith("_exps.weight")]
    assert {dtype for _, dtype in stacks} == {synth.MXFP4 if kind == "mxfp4" else synth.F32}
    job = {"model": str(model), "tokens": TOKENS[:40], "ways": ["token_by_token", "batched"]}
    theirs = results(Library("1.0", ours=False), {arch: job}, tmp_path)[arch]

    peers.call("make", "-s", "-C", peers.ROOT, "test-driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(peers.ROOT / "target" / "test-driver"), prepend=":")
    monkeypatch.setenv("HEARTH_TEST_DRIVER_STATS", str(tmp_path / "stats.json"))
    monkeypatch.setenv("HEARTH_PLACEMENT", "fill")
    half = {"moe_cache_size": int(0.6 * sum(synth.nbytes(shape, dtype) for shape, dtype in stacks))}
    jobs = {"cpu": job | {"work": True}, "split": job | {"work": True, "gpu_layers": 99, "context": half}}
    ours = results(Library("1.0", ours=True), jobs, tmp_path)
    assert_same(f"{arch} {kind}", ours["split"], theirs, 5e-3)
    assert 0.2 < ours["split"]["work"] / ours["cpu"]["work"] < 0.8
    assert json.loads((tmp_path / "stats.json").read_text())["launches"] > 40


@pytest.mark.parametrize("arch", ["llama", "bamboo", "falcon", "opt"])
def test_sparse_models_of_other_shapes(arch, tmp_path):
    shape = ["--embd", 192, "--ff", 1120, "--layers", 3, "--heads", 6, "--kv-heads", 2, "--rank", 128, "--seed", 7]
    options = ["--threshold", 0.5, "--density", 0.3, "--no-dense", "--activation-dir", "none"]
    options += ["--single-norm", "--vocab", peers.ROOT / "tests" / "fixtures" / "llama.powerinfer.gguf"]
    peers.call(sys.executable, TOOLS / "synth.py", "make", tmp_path / "m", "--arch", arch, *shape, *options)
    path = tmp_path / "m.powerinfer.gguf"
    job = {"model": str(path), "tokens": TOKENS, "ways": ["token_by_token", "batched"]}
    ours = results(Library("1.0", ours=True), {arch: job}, tmp_path)[arch]
    assert_same(arch, ours, dict.fromkeys(ours, synth.forward(synth.Gguf(path), TOKENS)), 3e-3)
    assert median_error(ours["batched"], synth.forward(synth.Gguf(path), TOKENS, threshold=0)) > 1e-2


# With flash attention, upstream aborts on T5 in a unified cache.
T5_CONTEXT = {"kv_unified": True, "n_ctx": 512, "flash_attn_type": 0}
REAL = {
    "gpt2": ("openai-community/gpt2", {"ways": ["token_by_token", "batched", "restored"]}),
    "t5-small": (
        "google-t5/t5-small",
        {"prompt": list(range(100, 300)), "context": T5_CONTEXT, "ways": WAYS},
    ),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        {"context": {"embeddings": True, "pooling_type": 0}, "ways": ["batched"]},
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_real_models(name, tmp_path):
    hub_name, job = REAL[name]
    jobs = {name: {"model": str(peers.converted(name, hub_name)), "tokens": [1000 + t for t in TOKENS[:24]], **job}}
    ours, theirs = (results(Library("1.0", ours), jobs, tmp_path)[name] for ours in (True, False))
    assert_same(name, ours, theirs, 5e-3)


def test_t5_translates_through_upstreams_program():
    prompt = "translate English to German: The house is wonderful."
    model = peers.converted("t5-small", REAL["t5-small"][0])
    ours, theirs = (
        Library("1.0", ours).tool("llama-simple", "-m", model, "-n", 16, prompt)[0] for ours in (True, False)
    )
    assert "Das Haus ist wunderbar" in ours and ours == theirs


def test_minilm_embeds_through_upstreams_program():
    arguments = ["-m", peers.converted("minilm", REAL["minilm"][0]), "--embd-output-format", "array"]
    arguments += ["-p", "Hello world\nA cat sits on the mat.\nA kitten rests on a rug."]
    ours, theirs = (
        np.array(json.loads(Library("1.0", o).tool("llama-embedding", *arguments)[0])) for o in (True, False)
    )
    assert median_error(ours, theirs) <= 5e-3
    assert ours[1] @ ours[2] > ours[0] @ ours[1] + 0.3
