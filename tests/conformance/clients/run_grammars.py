"""Walks through grammars and reports the allowed tokens at each step."""

import zlib

import numpy as np
from sampling import serve


def describe(llama, sampler, ids, rng):
    """A long list and a short one, since a library may treat them differently."""
    allowed = llama.allowed(sampler, ids)
    few = np.concatenate([rng.choice(ids, 20), allowed[:5]])
    return allowed, [len(allowed), zlib.crc32(allowed.tobytes()), llama.allowed(sampler, few).tolist()]


def run_case(llama, grammar, seed=0, text="", steps=0, first_ids=None, lazy=None):
    """Accepts `text`, then `steps` random allowed tokens. `lazy` is a constructor, patterns and token texts."""
    if lazy:
        kind, patterns, spellings = lazy
        sampler = llama.lazy_grammar(kind, grammar, patterns, [llama.tokenize(word)[-1] for word in spellings])
    else:
        sampler = llama.grammar(grammar)
    if not sampler:
        return None
    rng = np.random.default_rng(seed)
    ids = np.arange(first_ids or llama.n_vocab)
    script = llama.tokenize(text)
    trace = []
    for step in range(len(script) + steps):
        allowed, description = describe(llama, sampler, ids, rng)
        trace.append(description)
        if step < len(script):
            token = script[step]
        elif len(allowed) == 0:
            break
        else:
            # Low ids are single bytes, which split characters and close strings.
            token = int(rng.choice(allowed[:400] if rng.random() < 0.7 else allowed))
        llama.accept(sampler, token)
        if llama.is_eog(token):
            llama.reset(sampler)
        elif step % 5 == 4:
            sampler, original = llama.clone(sampler), sampler
            llama.free(original)
    llama.free(sampler)
    return trace


serve(run_case)
