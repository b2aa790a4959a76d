"""Seeded adapters for SmolLM2-135M."""

import struct

import numpy as np

EMBEDDING, KEY_VALUE, FEED_FORWARD, LAYERS = 576, 192, 1536, 30
ALIGNMENT = 32


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def padded(data):
    return data + bytes(-len(data) % ALIGNMENT)


def write_gguf(path, metadata, tensors):
    """Writes string and float metadata, and F32 tensors."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        header += string(key)
        header += struct.pack("<I", 8) + string(value) if isinstance(value, str) else struct.pack("<If", 6, value)
    data = b""
    for name, tensor in tensors.items():
        header += string(name) + struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *tensor.shape[::-1], 0, len(data))
        data += padded(tensor.astype("<f4").tobytes())
    path.write_bytes(padded(header) + data)
    return path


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
        "general.architecture": "llama",
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 8.0,
    }
    return write_gguf(path, metadata, tensors)
