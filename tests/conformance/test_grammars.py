"""GBNF against upstream: the same set of allowed tokens after every step."""

import random

import peers
import pytest
from sampling_cases import assert_same, run_cases

VOCABS = ["llama-spm", "gpt-2"]
# The token ranges leave out GPT-2's byte C0, after which upstream would let an overlong NUL through.
TERMINALS = [
    *['"a"', '"ab"', '" "', '"the"', '"é"', '"\\u6b6a"', '"\\U0001F384"', '"\\n"', "."],
    *["[a-e]", "[^a-m]", "[0-9 ,-]", "[^é\\x00-\\x20]", "[α-ωа-я]", "[\\u3040-\\u30ff]"],
    *["<[300]>", "<[100-120,126-140,400]>", "!<[270-280]>"],
]
REPEATS = ["", "", "", "", "?", "*", "+", "{2}", "{0,3}", "{1,}", "{2,4}", "{1,5000}"]
CALL = 'root ::= "<call>" [a-z]+ "</call>" .*'


def random_sequence(rng, depth):
    def element():
        kind = rng.random()
        if kind < 0.25 and depth > 0:
            return f"({random_choice(rng, depth - 1)})"
        # A terminal comes first, because upstream misses some left recursion and then never returns.
        return f'("b" {rng.choice(["root", "other"])})' if kind < 0.35 else rng.choice(TERMINALS)

    return " ".join(element() + rng.choice(REPEATS) for _ in range(rng.choice([0, 1, 1, 2, 2, 3])))


def random_choice(rng, depth):
    return " | ".join(random_sequence(rng, depth) or '""' for _ in range(rng.randint(1, 3)))


def run(vocab, cases, abi="1.0"):
    return run_cases(abi, "run_grammars.py", vocab, cases)


@pytest.mark.parametrize("vocab", VOCABS)
def test_upstreams_grammars(vocab):
    files = sorted((peers.upstream_source() / "grammars").glob("*.gbnf"))
    results = run(vocab, [{"grammar": file.read_text(), "seed": seed, "steps": 30} for seed, file in enumerate(files)])
    assert all(theirs for _, _, theirs in results)
    assert_same(results)


@pytest.mark.parametrize("vocab", VOCABS)
def test_random_grammars(vocab):
    rng = random.Random(vocab)
    grammars = [f"root ::= {random_choice(rng, 2)}\nother ::= {random_choice(rng, 1)}" for _ in range(200)]
    cases = [{"grammar": text, "seed": seed, "steps": 8, "first_ids": 1200} for seed, text in enumerate(grammars)]
    # We also take repeats of something that may be empty, which upstream calls left recursion.
    results = [result for result in run(vocab, cases) if result[2] is not None]
    assert len(results) > 100
    assert_same(results)


def test_the_same_syntax_is_refused():
    bodies = ['"a', "[a", "(", '"a")', "*", '""*', '"a"{', '"a"{,2}', '"a"{3,2}', '"a"{2001}', '"\\q"', '"\\x1"']
    bodies += ["missing", "a_b", 'root "a"', "root", "<[1", "<[2-1]>", "<[]>", "<no such>", "!a", '"a"\n| "b"']
    accepted = ["", "[]", "[^]", "[a-]", "[--a]", "[z-a]", '"a" # b', '\n"a" |\n"b"', '"a"{ 1 ,2 }', '"a"{0}', "|"]
    accepted += ['("a"*)*', '"a"\r\nroot ::= "b"', "<|endoftext|>", '"a"{2}{2}', 'x root | "."\nx ::= [a-c]*']
    cases = [{"grammar": f"root ::= {body}", "steps": 4, "first_ids": 1200} for body in bodies + accepted]
    results = run("gpt-2", cases)
    assert [theirs is not None for _, _, theirs in results] == [False] * len(bodies) + [True] * len(accepted)
    assert_same(results)


@pytest.mark.parametrize("vocab", VOCABS)
def test_lazy_triggers(abi, vocab):
    text = "Sure 歪🎄. >>>all <calm> then\n>>>x(<call>weather</call> done"
    patterns = [
        "<call>",
        r"\((<call>)",
        r">>>(?!all)x\((z*)(<)",
        r"^[\s\S]*?(<call>)[\s\S]*$",
        "^<call>",
        "歪.*\n.*(<c)",
    ]
    triggers = [["grammar_lazy_patterns", [pattern, "never"], []] for pattern in patterns]
    if abi == "b9222":
        triggers.append(["grammar_lazy", ["(?)", "<call>"], []])
    cases = [{"grammar": CALL, "text": text, "lazy": lazy, "first_ids": 1200} for lazy in triggers]
    by_token = ["grammar_lazy_patterns", [], ["a then"]]
    cases.append({"grammar": 'root ::= " then" [ a-z]+', "text": "1, 2 then go on", "lazy": by_token})
    results = run(vocab, cases, abi)
    constrained = [any(step[0] < theirs[0][0] for step in theirs) for _, _, theirs in results]
    assert constrained.count(False) == 1
    assert_same(results)
