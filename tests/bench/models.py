"""The models of the benchmark and of the quality tests. Each is made once, into the cache."""

import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import peers
import synth

# Every tensor of a wide model has this one format.
WIDE_FORMATS = ["bf16", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"]
# LLaMA-2-7B's shapes, with ProSparse-7B's published rates: 25% of the neurons predicted, 11% active.
SEVEN_B = "--type q4_0 --embd 4096 --ff 11008 --layers 32 --heads 32 --rank 1536"
SEVEN_B_RATES = "--density 0.25 --hot-share 0.55 --precision 0.45"


def path(name):
    """The file of a model such as smollm2-q8_0, wide-q4_k or 7b.dense."""
    if name.startswith("smollm2-"):
        return peers.smollm2(name.removeprefix("smollm2-"))
    target = peers.MODELS / f"{name}.gguf"
    if not target.exists():
        print(f"making {target}", file=sys.stderr)
        peers.MODELS.mkdir(parents=True, exist_ok=True)
        # Files appear under their names only when they are whole.
        with tempfile.TemporaryDirectory(dir=peers.MODELS) as folder:
            make(name, Path(folder) / target.name)
            for made in Path(folder).glob("*.gguf"):
                made.rename(peers.MODELS / made.name)
    return target


def make(name, target):
    if name in ("7b.powerinfer", "7b.dense"):
        vocabulary = peers.upstream_source() / "models" / "ggml-vocab-llama-spm.gguf"
        options = [*SEVEN_B.split(), *SEVEN_B_RATES.split(), "--activation-dir", "none", "--vocab", vocabulary]
        peers.call(sys.executable, synth.__file__, "make", target.with_name("7b"), *options)
    elif name == "7b.dense-q4_k_m":
        repeat_as_q4_k_m(path("7b.dense"), target)
    elif name == "experts-q4_k":
        random_experts(target)
    elif name == "wide-f16":
        widen(peers.smollm2(), target)
    else:
        kind = name.removeprefix("wide-")
        # Upstream has no recipe that is all MXFP4, but takes it as an override.
        recipe = "q8_0" if kind == "mxfp4" else kind
        overrides = ["--token-embedding-type", kind, "--tensor-type", f"blk.*={kind}"]
        quantize(path("wide-f16"), target, recipe, *(overrides if kind == "mxfp4" else ["--pure"]))


def quantize(source, target, recipe, *options):
    command = [peers.upstream_bin() / "llama-quantize", *options, source, target, recipe, len(os.sched_getaffinity(0))]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise RuntimeError(f"llama-quantize failed:\n{done.stderr[-2000:]}")


def repeat_as_q4_k_m(source, target):
    """Gives every tensor the type that upstream's Q4_K_M recipe would, in a fraction of its time.

    The recipe has two kinds of layer, with more and with fewer bits, and a model of two layers gets one of each.
    Upstream quantizes such a model, and its layers are repeated. Dense speed does not depend on the values.
    """
    dense = synth.Gguf(source)
    layers = dense.val("llama.block_count")
    short, quantized = target.with_suffix(".short"), target.with_suffix(".quantized")
    kept = [name for name in dense.info if not name.startswith("blk.") or name.split(".")[1] in ("0", "1")]
    metadata = {**dense.kv, "llama.block_count": (synth.U32, 2)}
    synth.write_gguf(short, b"GGUF", metadata, [dense.entry(name) for name in kept])
    quantize(short, quantized, "q4_k_m", "--allow-requantize")
    donor, tensors = synth.Gguf(quantized), []
    for name in dense.info:
        donor_name = name
        if name.startswith("blk."):
            _, layer, role = name.split(".", 2)
            inner = int(layer) - layers // 8
            more_bits = inner < 0 or inner % 3 == 2 or int(layer) >= 7 * layers // 8
            donor_name = f"blk.{int(more_bits)}.{role}"
        tensors.append(donor.entry(donor_name, name))
    synth.write_gguf(target, b"GGUF", {**donor.kv, "llama.block_count": (synth.U32, layers)}, tensors)


def widen(source, target):
    """Rewrites SmolLM2 as the same function with widths that are multiples of 256, as K-quants need.

    The 576 channels of the residual stream are scattered among 768 and the rest stay zero, which keeps the trained
    weights and the outliers of the activations. The first group of heads runs twice, at half weight each time.
    """
    model = synth.Gguf(source)
    narrow, wide, head, group = 576, 768, 64, 3
    channels = np.sort(np.random.default_rng(0).permutation(wide)[:narrow])

    def spread(values, axis):
        result = np.zeros([wide if index == axis else size for index, size in enumerate(values.shape)], np.float32)
        result[(slice(None),) * axis + (channels,)] = values
        return result

    def widened(name):
        values, role = model[name], name.split(".")[-2]
        if role.endswith("norm"):
            return spread(values * math.sqrt(narrow / wide), 0)
        if role in ("attn_q", "attn_k", "attn_v"):
            values = np.vstack([values, values[: head * group if role == "attn_q" else head]])
        elif role == "attn_output":
            values[:, : head * group] /= 2
            values = np.hstack([values, values[:, : head * group]])
        return spread(values, 0 if role in ("attn_output", "ffn_down") else 1).astype(np.float16)

    sizes = {narrow: wide, 3 * head: 4 * head}
    tensors = [
        (name, [sizes.get(size, size) for size in shape], kind, partial(widened, name))
        for name, (shape, kind, _) in model.info.items()
    ]
    epsilon = "llama.attention.layer_norm_rms_epsilon"
    metadata = model.kv | {
        "llama.embedding_length": (synth.U32, wide),
        "llama.attention.head_count": (synth.U32, 4 * group),
        "llama.attention.head_count_kv": (synth.U32, 4),
        epsilon: (synth.FLT, model.val(epsilon) * narrow / wide),
    }
    synth.write_gguf(target, b"GGUF", metadata, tensors)


def random_experts(target):
    """Twelve of Qwen3-30B-A3B's 48 layers, with random Q4_K weights and LLaMA's vocabulary: 4.3 GB."""
    width, neurons, experts, layers, heads, kv_heads, head = 2048, 768, 128, 12, 32, 4, 128
    vocabulary = synth.Gguf(peers.upstream_source() / "models" / "ggml-vocab-llama-spm.gguf")
    tokens, random = len(vocabulary.val("tokenizer.ggml.tokens")[1]), np.random.default_rng(0)

    def matrix(name, *shape, deviation=None):
        def blocks():
            data = np.frombuffer(bytearray(random.bytes(synth.nbytes(shape, synth.Q4_K))), np.uint8).reshape(-1, 144)
            # Every sub-block has scale and minimum 8, and uniform codes have mean 7.5 and deviation 4.6.
            step = (deviation or shape[-1] ** -0.5) / (8 * 4.6)
            data[:, :16] = [*np.float16([step, 7.5 * step]).tobytes(), *[8] * 8, *[0x88] * 4]
            return data

        return f"{name}.weight", shape, synth.Q4_K, blocks

    def floats(name, values):
        return f"{name}.weight", values.shape, synth.F32, lambda: values.astype(np.float32)

    tensors = [matrix("token_embd", tokens, width, deviation=1), matrix("output", tokens, width)]
    tensors.append(floats("output_norm", np.ones(width)))
    for layer in (f"blk.{index}" for index in range(layers)):
        norms = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": head, "attn_k_norm": head}
        tensors += [floats(f"{layer}.{name}", np.ones(size)) for name, size in norms.items()]
        tensors += [
            floats(f"{layer}.ffn_gate_inp", random.normal(0, width**-0.5, (experts, width))),
            matrix(f"{layer}.attn_q", heads * head, width),
            *(matrix(f"{layer}.attn_{name}", kv_heads * head, width) for name in "kv"),
            matrix(f"{layer}.attn_output", width, heads * head),
            *(matrix(f"{layer}.ffn_{name}_exps", experts, neurons, width) for name in ("gate", "up")),
            matrix(f"{layer}.ffn_down_exps", experts, width, neurons),
        ]
    sizes = {"block_count": layers, "context_length": 4096, "embedding_length": width, "feed_forward_length": neurons}
    sizes |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": neurons}
    attention = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head, "value_length": head}
    sizes |= {f"attention.{key}": size for key, size in attention.items()}
    metadata = {key: value for key, value in vocabulary.kv.items() if key.startswith("tokenizer.")}
    metadata |= {f"qwen3moe.{key}": (synth.U32, size) for key, size in sizes.items()}
    metadata["general.architecture"] = (synth.STR, "qwen3moe")
    metadata["qwen3moe.attention.layer_norm_rms_epsilon"] = (synth.FLT, 1e-6)
    synth.write_gguf(target, b"GGUF", metadata, tensors)


@dataclass(frozen=True)
class Weights:
    """What a dense pass over a model has to read and to compute."""

    bytes_per_pass: int
    layer_weights: int
    cache_bytes_per_cell: int


def weights(file):
    model = synth.Gguf(file)
    names = sorted(model.info, key=lambda name: model.info[name][2])
    sizes = np.diff([*(model.info[name][2] for name in names), len(model.buf) - model.base])
    # Only one row of the embeddings is read, unless they are the output matrix too.
    unread = "token_embd.weight" if "output.weight" in model.info else None
    matrices = {name: shape for name, (shape, _, _) in model.info.items() if "blk." in name and len(shape) == 2}
    return Weights(
        bytes_per_pass=sum(int(size) for name, size in zip(names, sizes, strict=True) if name != unread),
        layer_weights=sum(map(math.prod, matrices.values())),
        cache_bytes_per_cell=sum(
            2 * shape[0] for name, shape in matrices.items() if name.split(".")[2] in ("attn_k", "attn_v")
        ),
    )
