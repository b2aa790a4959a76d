"""Every sampler against upstream's on seeded input: the same ids, logits, probabilities and flags, bit for bit."""

import random

import pytest
from libraries import Library, compile_program
from sampling_cases import CLIENTS, assert_same, run_cases

SEEDS = [0, 1, 42, 2**32 - 2]
MIN_KEEP = [0, 1, 3, 200]
BREAKERS = [[], ["\n", ":", '"', "*"], ["", "he ca", "t on t"], ["x" * 50, " sat on", "."]]
# The values that each argument is drawn from; they include those that turn the sampler off.
SETTINGS = {
    "top_k": [[-1, 0, 1, 5, 40, 128, 129, 700, 5000]],
    "top_p": [[0, 0.1, 0.5, 0.95, 0.9999, 1], MIN_KEEP],
    "min_p": [[0, 0.001, 0.05, 0.5, 1, 2], MIN_KEEP],
    "typical": [[0, 0.3, 0.9, 1], MIN_KEEP],
    "xtc": [[0, 0.5, 1], [0, 0.02, 0.1, 0.6], MIN_KEEP, SEEDS],
    "penalties": [[-1, 0, 1, 6, 64], [1, 0.8, 1.3], [0, 0.2], [0, -0.3, 0.7]],
    "dry": [[0, 0.8, 2], [0.5, 1, 1.75, 1e10], [-1, 0, 1, 2], [-1, 0, 5, 64], [[]]],
    "logit_bias": [[[], [[0, 2.5], [1, -1]], [[3, 1], [3, 2], [90000, 5], [-1, 1], [20, 4]]]],
    "temp": [[-1, 0, 0.3, 1, 1.7]],
    "temp_ext": [[0, 0.8, 1], [-1, 0, 0.5, 1.5], [0.5, 1, 2]],
    "top_n_sigma": [[-1, 0, 0.5, 2]],
    "greedy": [],
    "dist": [SEEDS],
    "mirostat": [[32000], SEEDS, [2, 5], [0.1, 1], [0, 1, 2, 100]],
    "mirostat_v2": [SEEDS, [0.1, 2, 5], [0.1, 1]],
    "adaptive_p": [[-1, 0, 0.3, 1.5], [-1, 0.9, 2], SEEDS],
}
SELECTORS = ["greedy", "dist", "mirostat", "mirostat_v2", "adaptive_p"]
# These can bring a probability to zero, after which upstream's typical sampler sorts by NaN.
ZEROING = ["temp", "temp_ext", "top_n_sigma", "dry"]
COUNTS = [1, 2, 7, 100, 300, 1500]
REPETITIVE = 'The cat sat on the mat. The cat sat on the hat: "the cat sat"\nand the cat sat on the mat. ' * 3


def draw(rng, kind):
    return [kind, *map(rng.choice, SETTINGS[kind])]


def case(rng, sampler, **options):
    shape = {"seed": rng.randrange(1000), "count": rng.choice(COUNTS), "spread": rng.choice([0.5, 2, 5])}
    if "typical" in str(sampler):
        # In longer lists two candidates come to be equally typical, and their order is arbitrary.
        shape["count"] = min(shape["count"], 100)
    return {"sampler": sampler, **shape, **options}


def check(abi, cases):
    assert_same(run_cases(abi, "run_samplers.py", "llama-spm", cases))


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_sampler(abi, kind):
    rng = random.Random(kind)
    check(abi, [case(rng, draw(rng, kind)) for _ in range(60)])


def test_random_chains(abi):
    rng = random.Random(1)
    cases = []
    for _ in range(300):
        kinds = rng.sample([kind for kind in SETTINGS if kind not in SELECTORS], rng.randrange(1, 7))
        if "temp" in kinds and "temp_ext" in kinds:
            # Together they can overflow a logit, from which upstream computes NaN.
            kinds.remove("temp")
        if "typical" in kinds:
            kinds.sort(key=lambda kind: kind in ZEROING)
        if "logit_bias" in kinds and set(kinds) & set(ZEROING):
            # A bias leaves `sorted` set; if the first candidate is then ruled out, upstream computes NaN.
            kinds.sort(key=lambda kind: kind != "logit_bias")
        members = [draw(rng, kind) for kind in [*kinds, rng.choice(SELECTORS)]]
        cases.append(case(rng, ["chain", ["chain", *members[:2]], *members[2:]]))
    check(abi, cases)


def test_equal_logits_under_top_k(abi):
    rng = random.Random(2)
    chains = [["chain", ["top_k", k], ["top_p", 0.95, 1], ["dist", k]] for k in [1, 2, 5, 40, 127, 128] * 5]
    check(abi, [case(rng, chain, ties=True) for chain in chains])


def test_dry_breakers(abi):
    rng = random.Random(3)
    samplers = [["dry", 0.8, 1.75, allowed, -1 if abi == "b9222" else 64, b] for b in BREAKERS for allowed in [1, 3]]
    check(abi, [case(rng, sampler, text=REPETITIVE) for sampler in samplers])


def test_infill(abi):
    rng = random.Random(4)
    prefixes = "a an and ant anti any t th the then there these i in int into"
    cases = [case(rng, ["chain", ["top_k", k], ["infill"]]) for k in [1, 3, 40, 200] * 8]
    check(abi, cases + [case(rng, ["infill"], text=prefixes) for _ in range(12)])


def test_a_cpp_caller_with_its_own_samplers_and_mistakes(abi, model, tmp_path):
    library = Library(abi, ours=True)
    flags = [
        "-std=c++17",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Wno-deprecated-declarations",
        *library.includes,
        *["-DABI_1"] * (abi == "1.0"),
    ]
    program = compile_program(tmp_path / "own", *flags, CLIENTS / "own_samplers.cpp", library.path, compiler="c++")
    stdout, _ = library.run(program, model, env={"LD_LIBRARY_PATH": str(library.path.parent)}, launch=False)
    assert stdout == "passed\n"
