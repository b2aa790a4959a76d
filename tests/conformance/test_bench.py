"""The benchmark's bookkeeping. No speed is asserted here."""

from pathlib import Path
from xml.etree import ElementTree

import bench
import pytest
import report

SAMPLE = Path(report.__file__).with_name("results-v1.json")


def test_sides_take_turns_in_alternating_order():
    calls = []
    results = bench.take_turns(3, [lambda side=side: calls.append(side) or len(calls) for side in "ab"])
    assert "".join(calls) == "abbaab"
    assert results == [[1, 4, 5], [2, 3, 6]]


def test_a_side_is_judged_by_its_best_three_runs():
    assert bench.best([9, 1, 3, 50, 2, 4]) == 2


def test_version_1_results_become_tables_and_a_chart(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    report.publish(report.load(SAMPLE), page)
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
    assert "| Sample | 200 | 100 | **2.00x** | 1.2x, met | 50 / 100 | 10.0 (50%) | 10.0 (50%) |" in text
    assert "| Sample | 400 | 500 | **0.80x** | 1.25x, **missed** | 40.0 (40%) | 50.0 (50%) |" in text
    assert "| Idle | 2.00 ms | - | 1.00 ms, **missed** |" in text
    assert {"2.00x", "0.80x"} <= set(ElementTree.parse(page.with_suffix(".svg")).getroot().itertext())


def test_other_versions_are_refused(tmp_path):
    (tmp_path / "results.json").write_text('{"version": 2}')
    with pytest.raises(SystemExit, match="version 1"):
        report.load(tmp_path / "results.json")
