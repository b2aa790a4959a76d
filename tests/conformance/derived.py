"""Seeded adapters for SmolLM2-135M."""

import numpy as np
import synth

EMBEDDING, KEY_VALUE, FEED_FORWARD, LAYERS = 576, 192, 1536, 30


def write_lora(path):
    """Strong enough to move the logits well beyond rounding, weak enough to leave the text English."""
    random, rank = np.random.default_rng(1), 4
    shapes = {
        "attn_q": (EMBEDDING, EMBEDDING),
        "attn_k": (KEY_VALUE, EMBEDDING),
        "attn_v": (KEY_VALUE, EMBEDDING),
        "attn_output": (EMBEDDING, EMBEDDING),
        "ffn_gate": (FEED_FORWARD, EMBEDDING),
        "ffn_up": (FEED_FORWARD, EMBEDDING),
        "ffn_down": (EMBEDDING, FEED_FORWARD),
    }
    tensors = {}
    for layer in range(0, LAYERS, 3):
        for name, (outputs, inputs) in shapes.items():
            tensors[f"blk.{layer}.{name}.weight.lora_a"] = random.normal(0, 0.08, (rank, inputs))
            tensors[f"blk.{layer}.{name}.weight.lora_b"] = random.normal(0, 0.08, (outputs, rank))
    metadata = {
        "general.architecture": (synth.STR, "llama"),
        "general.type": (synth.STR, "adapter"),
        "adapter.type": (synth.STR, "lora"),
        "adapter.lora.alpha": (synth.FLT, 8.0),
    }
    entries = [(name, t.shape, synth.F32, lambda t=t: t.astype("<f4")) for name, t in tensors.items()]
    synth.write_gguf(path, b"GGUF", metadata, entries)
    return path
