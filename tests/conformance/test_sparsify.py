"""A sparsified file in upstream's programs: they run it on our library, and refuse it on their own."""

import subprocess

import peers
import pytest
from libraries import Library

SAMPLES = sorted((peers.ROOT / "tests" / "fixtures" / "sparsified").glob("*.gguf"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_only_our_library_loads_it(sample, abi):
    arguments = ["-m", sample, "-n", "8", "free of charge"]
    _, log = Library(abi, ours=True).tool("llama-simple", *arguments)
    assert "decoded 8 tokens" in log, log[-2000:]

    upstream = Library(abi, ours=False)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with upstream.start(upstream.programs / "llama-simple", *arguments, text=True, **pipes) as process:
        said = process.communicate()[0]
    assert process.returncode != 0 and "invalid magic" in said, said[-2000:]
