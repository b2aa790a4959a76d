"""Turns the benchmark's results into Markdown tables and an SVG chart."""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

VERSION = 1
BEGIN, END = "<!-- make bench-docs writes from here -->", "<!-- to here -->"
COLOURS = {"prompt": "#3b73b9", "generation": "#e0662b"}


def load(path):
    results = json.loads(path.read_text())
    if results.get("version") != VERSION:
        raise SystemExit(f"{path} is not a benchmark result of version {VERSION}")
    return results


def save(results, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".md").write_text(tables(results))
    path.with_suffix(".svg").write_text(chart(results))


def ratio(row):
    return row["hearth"]["tokens_per_second"] / row["upstream"]["tokens_per_second"]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + "\n" if rows else ""


def speed_cells(row):
    verdict = "met" if ratio(row) >= row["target"] else "**missed**"
    speeds = [row[side]["tokens_per_second"] for side in ("hearth", "upstream")]
    speeds = [f"{speed:.0f}" if speed >= 100 else f"{speed:.1f}" for speed in speeds]
    return [row["title"], *speeds, f"**{ratio(row):.2f}x**", f"{row['target']:g}x, {verdict}"]


def rate_cell(side, per_token, limit):
    """Billions of something a second, and their share of the machine's limit."""
    if not side.get(per_token):
        return "-"
    rate = side[per_token] * side["tokens_per_second"]
    return f"{rate / 1e9:.1f} ({rate / limit:.0%})"


def tables(results):
    prompts, generations, checks = [], [], []
    for row in results["speeds"]:
        limits, sides = results["limits"][str(row["threads"])], (row["hearth"], row["upstream"])
        if row["phase"] == "prompt":
            rates = [rate_cell(side, "multiply_adds_per_token", limits["multiply_adds"]) for side in sides]
            prompts.append([*speed_cells(row), *rates])
        else:
            sizes = " / ".join(f"{side['bytes_per_token'] / 1e6:,.0f}" for side in sides)
            rates = [rate_cell(side, "bytes_per_token", limits["bytes"]) for side in sides]
            generations.append([*speed_cells(row), sizes, *rates])
    for row in results["checks"]:
        ours, peer, limit = (
            "-" if row[key] is None else f"{row[key]:.2f} {row['unit']}" for key in ("value", "upstream", "limit")
        )
        checks.append([row["title"], ours, peer, f"{limit}, {'met' if row['value'] <= row['limit'] else '**missed**'}"])
    machine = [
        [f"{results['cpu']}", threads, f"{limits['bytes'] / 1e9:.1f}", f"{limits['multiply_adds'] / 1e9:.0f}"]
        for threads, limits in results["limits"].items()
    ]
    speeds = ["Hearth tokens/s", "llama.cpp tokens/s", "Ratio", "Target"]
    return (
        table(["Machine", "Threads", "Memory GB/s", "8-bit G multiply-adds/s"], machine)
        + table(["Generation", *speeds, "MB a token", "Hearth GB/s", "llama.cpp GB/s"], generations)
        + table(["Prompt", *speeds, "Hearth G multiply-adds/s", "llama.cpp G multiply-adds/s"], prompts)
        + table(["Check", "Hearth", "llama.cpp", "At most"], checks)
    )


def chart(results):
    """One pair of bars for each case but the sweep over formats, with llama.cpp as a line at 1."""
    rows = [row for row in results["speeds"] if not row["case"].startswith("format-")]
    titles = list(dict.fromkeys(row["title"] for row in rows))
    left, top, span, pitch, bar = 290, 62, 420, 44, 16
    width, bottom = left + span + 70, top + pitch * len(titles)
    unit = span / max([2.0, *map(ratio, rows)])

    def text(x, y, words, attributes=""):
        return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'

    def rect(x, y, width, height, colour):
        return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'

    parts = [
        rect(0, 0, width, bottom + 30, "white"),
        text(16, 26, f"Hearth's speed relative to llama.cpp ({results['cpu']})", 'font-size="16" font-weight="bold"'),
    ]
    for index, (phase, colour) in enumerate(COLOURS.items()):
        parts += [rect(left + 90 * index, 39, 12, 12, colour), text(left + 90 * index + 17, 50, phase)]
    for index, title in enumerate(titles):
        parts.append(text(left - 10, top + pitch * index + bar + 5, title, 'text-anchor="end"'))
    parts.append(rect(left + unit, top - 4, 1, bottom - top + 4, "#555"))
    parts.append(text(left + unit, bottom + 16, "llama.cpp = 1", 'text-anchor="middle"'))
    for row in rows:
        y = top + pitch * titles.index(row["title"]) + (bar + 1) * (row["phase"] == "generation")
        parts.append(rect(left, y, unit * ratio(row), bar, COLOURS[row["phase"]]))
        parts.append(text(left + unit * max(ratio(row), 1) + 6, y + bar - 3, f"{ratio(row):.2f}x"))
    size = f'width="{width}" height="{bottom + 30}" viewBox="0 0 {width} {bottom + 30}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([head, *parts, "</svg>\n"])


def publish(results, page):
    """Replaces the tables between the markers of a manual page, and the chart beside it."""
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} lacks the lines {BEGIN} and {END}")
    page.with_suffix(".svg").write_text(chart(results))
    picture = f"![Hearth's speed relative to llama.cpp]({page.stem}.svg)"
    page.write_text(f"{before}{BEGIN}\n\n{picture}\n\n{tables(results)}{END}{after}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit("usage: report.py RESULTS.json PAGE.md")
    publish(load(Path(sys.argv[1])), Path(sys.argv[2]))
