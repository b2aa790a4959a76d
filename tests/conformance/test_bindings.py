"""Current releases of bindings for other languages, unchanged, each on its own library and through `hearth exec`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peers
import pytest
import releases
from libraries import Library

CLIENTS = Path(__file__).with_name("clients")


def on_both(row, own, *command, **options):
    """The standard output on Hearth, which has to find the version itself, and on the binding's `own` library."""
    return [Library(row, ours).run(*command, own=own, **options)[0] for ours in [True, False]]


def test_node_llama_cpp(model):
    project = releases.node_project()
    own = next(project.glob("node_modules/@node-llama-cpp/linux-x64/bins/linux-x64/libllama.*.so"))
    ours, theirs = map(json.loads, on_both("0.9.0", own, "node", CLIENTS / "node_llama_cpp.mjs", model, cwd=project))
    assert "Paris" in theirs["results"]["chat"] and "Wednesday" in theirs["results"]["completion"]
    assert ours["results"] == theirs["results"]
    # Where Hearth cannot report a size, the binding complains and guesses.
    assert not [line for line in ours["complaints"] if "simulat" in line]
    assert all(0.4 < ours["sizes"][part] / theirs["sizes"][part] < 1.1 for part in ["model", "context"])


@pytest.mark.slow
def test_llama_cpp_2(model):
    client, libraries = releases.rust_client()
    ours, theirs = on_both("0.4.0", libraries / "libllama.so.0", client, model, env={"LD_LIBRARY_PATH": str(libraries)})
    assert "Paris" in theirs and "1969." in theirs
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.skipif(
    "HEARTH_TEST_YZMA" not in os.environ, reason="HEARTH_TEST_YZMA must name yzma 1.24.0's chat example"
)
def test_yzma(model):
    """The tests use no registry that has Go's modules, so this program has to be supplied."""
    own = releases.of("0.1.0").library
    command = [os.environ["HEARTH_TEST_YZMA"], "-lib", own.parent, "-model", model, "-top-k", "1", "-n", "64"]
    ours, theirs = on_both("0.1.0", own, *command, "-p", "What is the capital of France?")
    assert "Paris" in theirs and ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize(("row", "release"), [("b9460", "0.3.25"), ("0.1.0", "0.3.35")])
def test_an_older_llama_cpp_python(row, release, model, tmp_path):
    package = shutil.copytree(peers.python_binding(release) / "llama_cpp", tmp_path / "llama_cpp")
    (package / "lib").symlink_to(releases.of(row).library.parent)
    script = "import sys, llama_cpp; llm = llama_cpp.Llama(sys.argv[1], n_threads=2)"
    script += "; print(llm('Monday, Tuesday,', max_tokens=8, temperature=0)['choices'][0]['text'])"
    command = [sys.executable, "-c", script, model]
    ours, theirs = on_both(row, package / "lib/libllama.so", *command, cwd=tmp_path)
    assert "Wednesday" in theirs and ours == theirs

    # A wrong --abi must not reach the binding.
    wrong = [peers.HEARTH, "exec", "--abi", "1.0", "--", *command]
    result = subprocess.run(wrong, check=True, capture_output=True, text=True, env={"PYTHONPATH": tmp_path})
    assert result.stdout == theirs and f"it needs {row}, not the version in --abi" in result.stderr
