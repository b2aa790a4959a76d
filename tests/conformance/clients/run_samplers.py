"""Runs samplers over seeded logits and reports all that they leave behind at each step."""

import zlib
from ctypes import c_void_p

import numpy as np
from sampling import candidates, serve


def seeded_logits(rng, count, spread, ties):
    values = np.sort(rng.normal(0, spread, count))
    # C++ leaves the order of equal logits to its sort, so they are kept apart unless asked for.
    return rng.permutation(np.round(values) if ties else values + np.arange(count) * 1e-4)


def describe(rows, array):
    rows = rows.copy()
    # Ruled-out candidates all tie, so which of them stands where is arbitrary.
    rows["id"][rows["logit"] == -np.inf] = -1
    token = int(rows["id"][array.selected]) if 0 <= array.selected < len(rows) else None
    digests = {field: zlib.crc32(rows[field].tobytes()) for field in rows.dtype.names}
    return {"size": array.size, "selected": array.selected, "token": token, "sorted": array.sorted, **digests}


def run_case(llama, sampler, seed, count, spread=2.0, ties=False, text="", steps=24):
    """`text` supplies the history and the candidates; without it they are the first `count` ids."""
    rng = np.random.default_rng(seed)
    current = llama.sampler(*sampler)
    script = llama.tokenize(text)
    ids = np.unique(script) if text else np.arange(count)
    # b9222's clones of these two lose their state.
    can_clone = llama.abi == "1.0" or not any(f"'{kind}'" in str(sampler) for kind in ["penalties", "mirostat"])
    trace = [llama.name(current).decode(), llama.seed(current)]
    for step in range(len(script) or steps):
        result = describe(*llama.apply(current, candidates(ids, seeded_logits(rng, len(ids), spread, ties))))
        trace.append(result)
        chosen = result["token"] if result["token"] is not None else int(rng.integers(min(count, 4)))
        llama.accept(current, script[step] if script else chosen)
        if step == 7 and can_clone:
            current, original = llama.clone(current), current
            llama.free(original)
        elif step == 13 and llama.abi == "1.0":
            current, original = llama.sampler(*sampler), current
            llama.function("sampler_copy", None, c_void_p, c_void_p)(original, current)
            llama.free(original)
        elif step == 19:
            llama.reset(current)
    llama.free(current)
    return trace


serve(run_case)
