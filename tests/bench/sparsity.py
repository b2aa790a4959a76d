"""Speed against KL divergence for SmolLM2: sparsified at several budgets, and quantized. See docs/sparsify.md."""

import argparse
import json
import math
import tempfile
from contextlib import ExitStack

import bench
import engines
import models
import numpy as np
import peers
import report
from engines import AUTO, FLASH_OFF, FLASH_ON, Engine

BUDGETS = ["0.02", "0.05", "0.15"]
RECIPES = ["Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0"]
COMPARED_TOKENS, TIMED_TOKENS, ROUNDS = 1024, 32, 10
QUALITY = engines.BUILD / "sparsity-quality.json"
SERIES = {"sparsified": "#c2410c", "Hearth": "#1d4ed8", "llama.cpp": "#555555"}


def quantized(recipe):
    if recipe == "Q8_0":
        return peers.smollm2("q8_0")
    path = peers.MODELS / f"smollm2-upstream-{recipe.lower()}.gguf"
    if not path.exists():
        models.quantize(peers.smollm2(), path.with_suffix(".partial"), recipe)
        path.with_suffix(".partial").rename(path)
    return path


def sparsified(budget):
    """Calibrated on the model's own writing, so the text that it is measured on here is of another kind."""
    path = engines.BUILD / f"smollm2-q8_0-kl{budget}.gguf"
    if not path.exists():
        peers.call(peers.HEARTH, "sparsify", quantized("Q8_0"), "--max-kl", budget, "--output", path)
    return path


def entries():
    """Each point's series, label, library and file."""
    yield from (("llama.cpp", recipe, "upstream", quantized(recipe)) for recipe in RECIPES)
    yield from (("Hearth", recipe, "hearth", quantized(recipe)) for recipe in RECIPES)
    yield from (("sparsified", budget, "hearth", sparsified(budget)) for budget in BUDGETS)


def log_probabilities(side, path, step):
    with Engine(side, path, cells=COMPARED_TOKENS) as engine, tempfile.NamedTemporaryFile() as file:
        engine.ask("logits", AUTO, 0, COMPARED_TOKENS, step, file.name)
        logits = np.fromfile(file.name, np.float32).reshape(COMPARED_TOKENS, -1)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def measure_quality():
    """Each point's mean KL divergence from F16 and from Q8_0, both as llama.cpp runs them."""
    truths = [log_probabilities("upstream", path, 256) for path in (peers.smollm2(), quantized("Q8_0"))]
    quality = {}
    for series, label, side, path in entries():
        # Only token by token is a sparsified model approximate.
        found = log_probabilities(side, path, 1 if series == "sparsified" else 256)
        quality[f"{series} {label}"] = [float((np.exp(t) * (t - found)).sum(axis=1).mean()) for t in truths]
    QUALITY.write_text(json.dumps(quality))


def measure_speed(quality):
    with ExitStack() as stack:
        points, runners = [], []
        for series, label, side, path in entries():
            engine = stack.enter_context(Engine(side, path))
            flash = AUTO
            if side == "upstream":
                settings = [FLASH_ON, FLASH_OFF]
                trials = bench.take_turns(2, [engine.runner(1, TIMED_TOKENS, 1, setting) for setting in settings])
                flash = min(zip(settings, trials, strict=True), key=lambda t: min(run["seconds"] for run in t[1]))[0]
            kl, kl_from_input = quality[f"{series} {label}"]
            points.append({"series": series, "label": label, "kl": kl, "kl_from_input": kl_from_input})
            runners.append(engine.runner(1, TIMED_TOKENS, 1, flash))
        for point, runs in zip(points, bench.take_turns(ROUNDS, runners), strict=True):
            point["speed"] = TIMED_TOKENS / bench.best([run["seconds"] for run in runs])
            point["bytes"] = runs[-1]["bytes"] / TIMED_TOKENS
    return points


def table(points):
    def row(point):
        sparse = point["series"] == "sparsified"
        return [
            f"Q8_0, `--max-kl {point['label']}`" if sparse else point["label"],
            "Hearth" if sparse else point["series"],
            f"{point['kl']:.4f}",
            f"{point['kl_from_input']:.4f}" if sparse else "",
            f"{point['bytes'] / 1e6:.0f}" if point["bytes"] else "",
            f"{point['speed']:.0f}",
            f"{point['speed'] / points[0]['speed']:.2f}x",
        ]

    header = ["File", "Library", "KL from F16", "KL from its input", "MB a token", "Tokens/s", "Against the first"]
    return report.table(header, [row(point) for point in points])


def chart(points):
    width, height, left, top, right, bottom = 720, 420, 64, 44, 700, 368
    low, high = math.log10(0.002), math.log10(0.5)
    fastest = 50 * math.ceil(1.05 * max(point["speed"] for point in points) / 50)

    def x(kl):
        return round(left + (right - left) * (math.log10(kl) - low) / (high - low), 1)

    def y(speed):
        return round(bottom + (top - bottom) * speed / fastest, 1)

    def text(at_x, at_y, content, more="text-anchor='middle'"):
        return f"<text x='{at_x:g}' y='{at_y:g}' {more}>{content}</text>"

    lines = [
        f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12'>",
        f"<rect width='{width}' height='{height}' fill='white'/>",
        text((left + right) / 2, bottom + 40, "mean KL divergence from F16, in nats"),
        text(-(top + bottom) / 2, 18, "tokens generated per second", "text-anchor='middle' transform='rotate(-90)'"),
    ]
    for kl in [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5]:
        lines += [f"<path d='M{x(kl)} {top}V{bottom}' stroke='#e5e5e5'/>", text(x(kl), bottom + 18, kl)]
    for speed in range(0, fastest + 1, 50):
        lines.append(f"<path d='M{left} {y(speed)}H{right}' stroke='#e5e5e5'/>")
        lines.append(text(left - 8, y(speed) + 4, speed, "text-anchor='end'"))
    names = ["Hearth: Q8_0 sparsified, by budget", "Hearth: quantized", "llama.cpp: quantized"]
    for index, ((series, colour), name) in enumerate(zip(SERIES.items(), names, strict=True)):
        own = [(x(point["kl"]), y(point["speed"]), point["label"]) for point in points if point["series"] == series]
        lines.append(f"<path d='M{'L'.join(f'{a} {b}' for a, b, _ in own)}' fill='none' stroke='{colour}'/>")
        lines.append(text(left + 250 * index, 26, name, f"fill='{colour}' font-weight='bold'"))
        for a, b, label in own:
            lines.append(f"<circle cx='{a}' cy='{b}' r='4' fill='{colour}'/>")
            anchor = {"Q5_K_M": "end", "Q4_K_M": "start"}.get(label, "middle")
            lines.append(text(a, b + (18 if index else -9), label, f"text-anchor='{anchor}' fill='{colour}'"))
    return "\n".join([*lines, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["quality", "speed"], help="speed takes the last run's divergences")
    only = parser.parse_args().only
    engines.BUILD.mkdir(parents=True, exist_ok=True)
    if only != "speed":
        measure_quality()
    if only != "quality":
        points = measure_speed(json.loads(QUALITY.read_text()))
        (engines.BUILD / "sparsity.svg").write_text(chart(points))
        print(bench.cpu_name(), table(points), sep="\n\n")


if __name__ == "__main__":
    main()
