#!/usr/bin/env python3
"""sharpen.py MODEL...: rescale upstream's generated test models, in place, so that comparisons on them can fail.

Upstream fills every tensor with small noise, norms and scales included. Attention is then nearly uniform, and a
wrong RoPE base moves the logits by only 1e-6. This sets norms and scales near 1 and gives matrices unit gain.
"""

import math
import sys

import numpy as np
import synth

for path in sys.argv[1:]:
    model = synth.Gguf(path)
    for name, (shape, kind, offset) in model.info.items():
        if kind != synth.F32:
            continue
        values = np.memmap(path, np.float32, "r+", model.base + offset, tuple(shape))
        if name.endswith(("scale", "scale.weight", "rope_freqs.weight")) or (
            "norm" in name and name.endswith(".weight")
        ):
            if abs(values.mean()) < 0.5:
                values += 1
        elif name.endswith(".weight") and len(shape) > 1:
            gain = 1 if "embd" in name else 1 / math.sqrt(shape[-1])
            values *= gain / values.std()
        values.flush()
