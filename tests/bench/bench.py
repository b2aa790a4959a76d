"""Times Hearth against llama.cpp built for this CPU. docs/performance.md explains the method."""

import argparse
import contextlib
import fnmatch
import json
import math
import os
import platform
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import engines
import models
import report
from engines import AUTO, FLASH_OFF, FLASH_ON, Engine

OUTPUT = engines.BUILD / "results.json"
# Long enough for the threads of the side that just ran to stop spinning.
PAUSE = 0.03
# The machine's other tenants only ever slow a run down, so each side is judged by its best few.
BEST_OF = 3
# Runs of each flash attention setting before upstream's better one is chosen.
AUDITIONS = 2


@dataclass(frozen=True)
class Case:
    """A prompt and a generation on one model, with the ratios to upstream that they should reach."""

    name: str
    title: str
    model: str
    targets: tuple[float, float] = (1.0, 1.0)
    # What upstream runs, if not the same file.
    twin: str | None = None
    prompt: int = 512
    generate: int = 32
    # Tokens in the context before the timed ones.
    depth: int = 0
    sequences: int = 1
    threads: int | None = None
    rounds: int = 6
    # Whether upstream's flash attention setting is chosen by trial. Where attention is a negligible share of the
    # work, the default is kept.
    audition: bool = True


LARGE = {"prompt": 128, "generate": 12, "audition": False}
CASES = [
    Case("7b-sparse", "7B-shaped sparse Q4_0", "7b.powerinfer", (1.7, 2.0), twin="7b.dense", **LARGE),
    Case("7b-q4_0", "7B-shaped dense Q4_0", "7b.dense", (1.5, 1.15), **LARGE),
    Case("7b-q4_k_m", "7B-shaped dense Q4_K_M", "7b.dense-q4_k_m", (1.25, 1.15), **LARGE),
    Case("smollm2-q8_0", "SmolLM2-135M Q8_0", "smollm2-q8_0", (1.25, 1.2), rounds=16),
    Case("smollm2-q4_0", "SmolLM2-135M Q4_0", "smollm2-q4_0", (1.25, 1.4), rounds=16),
    Case("smollm2-f16", "SmolLM2-135M F16", "smollm2-f16"),
    Case("context", "SmolLM2 Q8_0, 4,096 tokens of context", "smollm2-q8_0", prompt=128, depth=4096),
    Case("sequences", "SmolLM2 Q8_0, 4 sequences", "smollm2-q8_0", prompt=64, sequences=4),
    Case("one-thread", "SmolLM2 Q8_0, 1 thread", "smollm2-q8_0", prompt=128, threads=1),
    *(
        Case(f"format-{name}", f"Widened SmolLM2 {name.upper()}", f"wide-{name}", prompt=128, generate=16)
        for name in models.WIDE_FORMATS
    ),
]


def best(times):
    return statistics.mean(sorted(times)[:BEST_OF])


def take_turns(rounds, runners):
    """Calls each runner once a round, reversing the order every round; returns the results of each."""
    results = [[] for _ in runners]
    for index in range(rounds):
        for runner, own in list(zip(runners, results, strict=True))[:: -1 if index % 2 else 1]:
            time.sleep(PAUSE)
            own.append(runner())
    return results


def compare(cases, options):
    """Runs cases that differ only in Hearth's model against the same runs of upstream."""
    case = cases[0]
    threads, peer_model = case.threads or options.threads, models.path(case.twin or case.model)
    setup = {"threads": threads, "sequences": case.sequences, "cells": (case.depth + 512) * case.sequences}
    phases = [
        ("prompt", (case.depth, case.prompt, case.prompt)),
        ("generation", (case.depth, case.generate, 1)),
    ]
    weights = models.weights(peer_model)
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(Engine("upstream", peer_model, **setup))
        ours = [stack.enter_context(Engine("hearth", models.path(each.model), **setup)) for each in cases]
        for engine in [peer, *ours]:
            engine.run(case.depth, 2, 1, FLASH_ON if engine is peer and case.audition else AUTO)
        for index, (phase, work) in enumerate(phases):
            if options.phase not in (None, phase):
                continue
            flash = AUTO
            if case.audition:
                settings = [FLASH_ON, FLASH_OFF]
                trials = take_turns(AUDITIONS, [peer.runner(*work, setting) for setting in settings])
                flash = min(zip(settings, trials, strict=True), key=lambda t: min(run["seconds"] for run in t[1]))[0]
            runners = [peer.runner(*work, flash), *(engine.runner(*work, AUTO) for engine in ours)]
            peer_runs, *our_runs = take_turns(options.rounds or case.rounds, runners)
            for each, runs in zip(cases, our_runs, strict=True):
                tokens = work[1] * case.sequences
                row = {"case": each.name, "title": each.title, "phase": phase, "target": each.targets[index]}
                row |= {"tokens": tokens, "threads": threads, "upstream_flash_attention": flash}
                for side, side_runs in [("hearth", runs), ("upstream", peer_runs)]:
                    times = [run["seconds"] for run in side_runs]
                    row[side] = {"seconds": times, "tokens_per_second": tokens / best(times)}
                if phase == "generation":
                    row["hearth"]["bytes_per_token"] = runs[-1]["bytes"] / tokens
                    row["upstream"]["bytes_per_token"] = weights.bytes_per_pass / case.sequences
                else:
                    row["upstream"]["multiply_adds_per_token"] = weights.layer_weights
                    if each.twin is None:
                        row["hearth"]["multiply_adds_per_token"] = weights.layer_weights
                yield row


def check(case, title, value, unit, limit, upstream=None):
    return {"case": case, "title": title, "value": value, "unit": unit, "limit": limit, "upstream": upstream}


def startup(options):
    """The time from starting a process to its first token, and the peak of resident memory."""
    model, cells = models.path("7b.dense"), 512
    with model.open("rb", buffering=0) as file:
        while file.read(1 << 24):
            pass

    def first_token(side):
        start = time.perf_counter()
        with Engine(side, model, threads=options.threads, cells=cells) as engine:
            answer = engine.run(0, 8, 8)
            return {"seconds": time.perf_counter() - start, "peak_rss": answer["peak_rss"]}

    ours, peer = take_turns(options.rounds or 3, [lambda: first_token("hearth"), lambda: first_token("upstream")])
    our_time, peer_time = (min(run["seconds"] for run in runs) for runs in (ours, peer))
    yield check("startup", "7B Q4_0: load and answer an 8-token prompt", our_time, "s", peer_time / 2, peer_time)
    with Engine("hearth", model, threads=options.threads, cells=cells) as engine:
        engine.run(0, 128, 128)
        peak = engine.run(128, 4, 1)["peak_rss"]
    limit = 1.1 * model.stat().st_size + cells * models.weights(model).cache_bytes_per_cell
    yield check("startup", "7B Q4_0: peak resident memory", peak / 1e9, "GB", limit / 1e9, peer[-1]["peak_rss"] / 1e9)


def crowded(options):
    """Sixteen threads confined to one CPU, against one thread there."""
    model, cpus = models.path("smollm2-q8_0"), {min(os.sched_getaffinity(0))}
    with Engine("hearth", model, threads=16, cpus=cpus) as many, Engine("hearth", model, threads=1, cpus=cpus) as one:

        def answer(engine):
            return lambda: engine.run(0, 32, 32)["seconds"] + engine.run(32, 16, 1)["seconds"]

        many_times, one_times = take_turns(options.rounds or 6, [answer(many), answer(one)])
    yield check("crowded", "16 threads on one CPU, time against 1 thread", best(many_times) / best(one_times), "x", 2)


def idle(options):
    """The CPU time of a process whose context has worked and now waits."""
    used = {}
    for side in ("hearth", "upstream"):
        with Engine(side, models.path("smollm2-q8_0"), threads=options.threads) as engine:
            engine.run(0, 8, 1)
            used[side] = 1000 * engine.ask("idle")["cpu_seconds"]
    # Waking from the sleep itself takes some tens of microseconds.
    yield check("idle", "CPU time of an idle context in one second", used["hearth"], "ms", 1, used["upstream"])


CHECKS = {"startup": (startup, "7b.dense"), "crowded": (crowded, "smollm2-q8_0"), "idle": (idle, "smollm2-q8_0")}


def raise_limits(limits, threads):
    """Measures the machine again, and keeps the best that was ever seen."""
    program = engines.compile_c("limits", ["-march=native", "-pthread"])
    measured = json.loads(subprocess.run([program, str(threads)], check=True, capture_output=True).stdout)
    seen = limits.setdefault(str(threads), measured)
    seen.update({key: max(value, seen[key]) for key, value in measured.items()})


def cpu_name():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def parse_options():
    names = [case.name for case in CASES] + list(CHECKS)
    parser = argparse.ArgumentParser(description=__doc__, epilog="Cases: " + " ".join(names))
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns such as 'format-*' (default: all)")
    parser.add_argument("--rounds", type=int, help="runs of each side (default: 6, and 16 for the SmolLM2 targets)")
    parser.add_argument("--phase", choices=["prompt", "generation"], help="time only this")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, default=OUTPUT, help="JSON file; the .md and .svg go beside it")
    parser.add_argument("--update", action="store_true", help="keep the output's earlier results for other cases")
    parser.add_argument("--prepare", action="store_true", help="only make the models")
    options = parser.parse_args()
    for pattern in options.cases:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no case matches {pattern}; there are: {' '.join(names)}")
    if options.threads < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--threads and --rounds must be at least 1")
    options.cases = {name for pattern in options.cases for name in fnmatch.filter(names, pattern)}
    return options


def main():
    options = parse_options()
    cases = [case for case in CASES if case.name in options.cases]
    checks = [entry for name, entry in CHECKS.items() if name in options.cases]
    for name in [case.model for case in cases] + [model for _, model in checks]:
        models.path(name)
    if options.prepare:
        return
    results = {"version": report.VERSION, "cpu": cpu_name(), "limits": {}, "speeds": [], "checks": []}
    if options.update and options.output.exists():
        results = report.load(options.output)
    order = [case.name for case in CASES]

    def record(kind, row):
        def key(row):
            return row["case"], row["title"], row.get("phase")

        results[kind] = [old for old in results[kind] if key(old) != key(row)] + [row]
        results["speeds"].sort(key=lambda row: (order.index(row["case"]), row["phase"] != "prompt"))
        report.save(results, options.output)

    # Cases that share a file of upstream's at the head of the table share its runs too.
    groups = {}
    for case in cases:
        groups.setdefault(case.name if case.audition else case.twin or case.model, []).append(case)
    measured_at = {}
    for group in groups.values():
        threads = group[0].threads or options.threads
        if time.monotonic() - measured_at.get(threads, -math.inf) > 60:
            raise_limits(results["limits"], threads)
            measured_at[threads] = time.monotonic()
        for row in compare(group, options):
            print(f"{row['case']} {row['phase']}: {report.ratio(row):.2f}x", flush=True)
            record("speeds", row)
    for measure, _ in checks:
        for row in measure(options):
            record("checks", row)
    print(f"\n{report.tables(results)}\nWritten to {options.output}, with a table and a chart beside it.")


if __name__ == "__main__":
    main()
