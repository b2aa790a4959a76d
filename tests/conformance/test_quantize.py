"""Upstream's llama-quantize on our library: the same tensor types as on its own, and no worse a model."""

import re
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import peers
import pytest
from libraries import Library

sys.path.insert(0, str(peers.ROOT / "tests" / "tools"))
import synth

UPSTREAM, HEARTH = Library("1.0", ours=False), Library("1.0", ours=True)
RECIPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]
OTHER_RECIPES = ["F32", "F16", "BF16", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_S", "Q4_1"]


def quantize(library, model, output, recipe, *options):
    library.tool("llama-quantize", *options, model, output, recipe)
    return output


def types(path):
    return {name: dtype for name, (_, dtype, _) in synth.Gguf(path).info.items()}


def write_model(path, arch, layers, heads=(4, 4), experts=0, narrow=True):
    """A file with a model's names and row lengths, which is all that a recipe looks at."""
    counts = {"block_count": layers, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    counts |= {"attention.head_count": heads[0], "attention.head_count_kv": heads[1], "vocab_size": 32}
    counts |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    keys = {f"{arch}.{key}": (synth.U32, count) for key, count in counts.items()}
    keys |= {f"{arch}.attention.layer_norm{kind}_epsilon": (synth.FLT, 1e-5) for kind in ["", "_rms"]}
    keys |= {"general.file_type": (synth.U32, 0), "general.quantization_version": (synth.U32, 2)}
    attention = ["attn_qkv"] if arch == "falcon" else ["attn_k", "attn_v"]
    shapes = dict.fromkeys([*attention, "attn_output", "ffn_down_exps" if experts else "ffn_down"], (2, 256))
    shapes |= {"attn_norm": (256,), "ffn_gate_inp": (2, 256)}
    shapes |= {"ffn_up": (2, 96), "ffn_gate": (2, 40)} if narrow else {}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in shapes.items()}
    shapes |= dict.fromkeys(["token_embd"] if layers < 16 else ["token_embd", "output"], (32, 256))
    random = np.random.default_rng(0)
    tensors = [
        (f"{name}.weight", shape, synth.F32, lambda shape=shape: random.standard_normal(shape, np.float32))
        for name, shape in shapes.items()
    ]
    synth.write_gguf(path, b"GGUF", {"general.architecture": (synth.STR, arch), **keys}, tensors)
    return path


def assert_same_types(abi, folder, model, recipe, *options):
    ours, theirs = (
        quantize(Library(abi, ours), model, folder / f"{ours}.gguf", recipe, *options) for ours in [True, False]
    )
    assert types(ours) == types(theirs), recipe
    assert synth.Gguf(ours).kv == synth.Gguf(theirs).kv


@pytest.mark.parametrize("shape", [("llama", 12), ("llama", 80, (4, 2)), ("llama", 16, (4, 4), 8), ("falcon", 32)])
def test_recipes_choose_upstreams_types(shape, tmp_path):
    model = write_model(tmp_path / "model.gguf", *shape)
    for recipe in RECIPES + OTHER_RECIPES:
        assert_same_types("1.0", tmp_path, model, recipe)


def test_options_choose_upstreams_types(abi, tmp_path):
    # With these options b9222 fails on rows that its blocks do not divide.
    model = write_model(tmp_path / "model.gguf", "llama", 16, narrow=False)
    for options in [
        ["--pure"],
        ["--leave-output-tensor", "--token-embedding-type", "q8_0"],
        ["--output-tensor-type", "f16", "--tensor-type", r"blk\.[0-3]\.attn_k=q5_0"],
        ["--override-kv", "a=str:text", "--override-kv", "b=int:7", "--override-kv", "c=bool:true"],
    ]:
        assert_same_types(abi, tmp_path, model, "Q4_K_M", *options)
    assert_same_types(abi, tmp_path, model, "COPY")


def test_an_importance_matrix_spares_its_columns(tmp_path):
    model = write_model(tmp_path / "model.gguf", "llama", 12)
    names = [f"blk.{layer}.attn_k.weight" for layer in range(12)]
    importance = np.where(np.arange(256) % 8 == 0, 100, 1).astype("<f4")
    entries = [struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 1, 256) for name in names]
    imatrix = tmp_path / "imatrix.dat"
    imatrix.write_bytes(struct.pack("<i", len(names)) + b"".join(entry + importance.tobytes() for entry in entries))

    def error(*options):
        exact, rounded = synth.Gguf(model), synth.Gguf(quantize(HEARTH, model, tmp_path / "out.gguf", "Q4_0", *options))
        return sum((np.square(exact[name] - rounded[name]) @ importance).sum() for name in names)

    assert error("--imatrix", imatrix) < 0.9 * error()


@pytest.mark.parametrize(("options", "cause"), [(["--prune-layers", "1"], "prune_layers"), ([], "file type 10")])
def test_what_is_unsupported_fails_loudly(options, cause, tmp_path):
    model = write_model(tmp_path / "model.gguf", "llama", 12)
    command = [
        HEARTH.programs / "llama-quantize",
        *options,
        model,
        tmp_path / "out.gguf",
        "Q4_0" if options else "Q2_K",
    ]
    with HEARTH.start(*command, stderr=subprocess.PIPE, text=True) as process:
        assert cause in process.communicate()[1] and process.returncode == 1
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_output(model, how, tmp_path):
    command = [peers.HEARTH, "quantize", model, "--type", "q5_k_m", "--threads", "1", "--output", tmp_path / "out.gguf"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not re.search(r"wchar: \d{7}", Path(f"/proc/{process.pid}/io").read_text()):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(how)
        message = process.communicate()[1]
    assert how == signal.SIGKILL or (process.returncode == 130 and "interrupted" in message)
    assert not list(tmp_path.iterdir())


def perplexity(model, logits, *options):
    text = peers.upstream_source() / "CONTRIBUTING.md"
    sizes = ["-c", 256, "-b", 256, "--chunks", 8]
    return "".join(
        UPSTREAM.tool("llama-perplexity", "-m", model, "-f", text, *sizes, "--kl-divergence-base", logits, *options)
    )


@pytest.fixture(scope="module")
def exact_logits(model, tmp_path_factory):
    logits = tmp_path_factory.mktemp("exact") / "logits.bin"
    perplexity(model, logits)
    return logits


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_our_files_are_as_close_to_f16_as_upstreams(model, exact_logits, recipe, tmp_path):
    def divergence(library):
        quantized = quantize(library, model, tmp_path / "out.gguf", recipe)
        report = perplexity(quantized, exact_logits, "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])

    ours, theirs = divergence(HEARTH), divergence(UPSTREAM)
    print(f"{recipe}: KL {ours:.5f}, upstream's {theirs:.5f}")
    assert ours <= 1.05 * theirs
