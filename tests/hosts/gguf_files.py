"""Writes GGUF files whose metadata a test spells out.

`synth` has a fuller writer, but it imports numpy, whose threads and memory do not belong in a capped, forking host.
"""

import struct
from pathlib import Path


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def value(item):
    if isinstance(item, list):
        return struct.pack("<IIQ", 9, 8, len(item)) + b"".join(map(string, item))
    if isinstance(item, str):
        return struct.pack("<I", 8) + string(item)
    return struct.pack("<II", 4, item) if isinstance(item, int) else struct.pack("<If", 6, item)


def write_gguf(keys, shapes=(), path="model.gguf"):
    """Values are text, integers, floats or lists of text. A shape is a name and a count of rows of 32 zeros."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(shapes), len(keys)), *(string(k) + value(v) for k, v in keys.items())]
    offset = 0
    for name, rows in shapes:
        parts.append(string(name) + struct.pack("<IQQIQ", 2, 32, rows, 0, offset))
        offset += 128 * rows
    Path(path).write_bytes(b"".join(parts) + bytes(offset + 32))
    return path
