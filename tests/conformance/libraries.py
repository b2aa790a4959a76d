"""Runs a program on upstream's libllama or on ours, and proves from the loader's trace which one it got."""

import hashlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import peers
import releases

# The versions whose programs we have, and whose library in Hearth stands alone.
ABIS = ["1.0", "b9222"]
TIMEOUT = 900


@dataclass(frozen=True)
class Library:
    abi: str
    ours: bool

    @property
    def programs(self):
        """The folder of this version's own, unchanged programs."""
        return peers.upstream_bin() if self.abi == "1.0" else peers.b9222_bin()

    @property
    def path(self):
        if self.abi == "1.0":
            return (peers.STAGE / "lib" if self.ours else self.programs) / "libllama.so.1"
        if self.ours:
            return peers.STAGE / "lib/hearth" / self.abi / "libllama.so.0"
        return self.programs.parent / "lib/libllama.so.0" if self.abi == "b9222" else releases.of(self.abi).library

    @property
    def files(self):
        """What the loader opens for it. A thin adapter brings the library for 1.0 along."""
        is_thin = self.ours and self.abi not in ABIS
        return [self.path, *(Library("1.0", ours=True).files if is_thin else [])]

    @property
    def includes(self):
        """Compiler flags for upstream's headers of this version."""
        if self.abi == "1.0":
            return [f"-I{peers.upstream_source() / folder}" for folder in ["include", "ggml/include"]]
        return [f"-I{self.programs.parent / 'include'}"] if self.abi == "b9222" else releases.of(self.abi).includes

    @contextmanager
    def start(self, *command, env=None, launch=True, own=None, **options):
        """Starts a command, through `hearth exec` for our library unless `launch` is false.

        `own` is the libllama that it has, if that is not this version's usual one.
        """
        # Some programs always take 4 threads, and upstream's would spin on a machine with fewer CPUs.
        env = {**os.environ, "OMP_WAIT_POLICY": "passive", **(env or {})}
        if self.ours and launch:
            # An interpreter does not link libllama, so it has to be told the version.
            stated = ["--abi", self.abi] if command[0] == sys.executable and not own else []
            command = [peers.HEARTH, "exec", *stated, "--", *command]
        elif launch and not own:
            env["LLAMA_CPP_LIB_PATH"] = str(self.path.parent)
        with tempfile.TemporaryDirectory() as traces:
            env |= {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": f"{traces}/trace"}
            with subprocess.Popen([str(word) for word in command], env=env, **options) as process:
                try:
                    yield process
                finally:
                    process.kill()
            # The same process may have been `hearth exec` first; each program starts with the loader itself.
            trace = re.split(r"calling init: \S*/ld-linux", Path(f"{traces}/trace.{process.pid}").read_text())[-1]
        loaded = {Path(path).resolve() for path in re.findall(r"calling init: (.*/libllama\.\S*)", trace)}
        expected = [own] if own and not self.ours else self.files
        assert loaded == {path.resolve() for path in expected}, f"{command[0]} ran on {loaded}"

    def run(self, *command, stdin="", **options):
        """Runs a command that must succeed, and returns its stdout and stderr."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with self.start(*command, text=True, errors="replace", **pipes, **options) as process:
            stdout, stderr = process.communicate(stdin, timeout=TIMEOUT)
            assert process.returncode == 0, f"exit status {process.returncode}\n{stdout[-2000:]}\n{stderr[-2000:]}"
        assert "internal error" not in stderr, stderr[-4000:]
        return stdout, stderr

    def tool(self, name, *arguments, env=None, **options):
        env = {"LD_PRELOAD": str(log_drain()), **(env or {})}
        return self.run(self.programs / name, *arguments, env=env, **options)

    def client(self, script, *arguments):
        """Runs a script of clients/ with llama-cpp-python, and returns the JSON that it prints."""
        peers.upstream_source()
        stdout, _ = self.run(sys.executable, script, *arguments, env={"PYTHONPATH": str(peers.PYTHON_BINDING)})
        return json.loads(stdout)


def both(abi, scenario, *inputs):
    """What `scenario(library, *inputs)` returns on our library and on upstream's, as JSON values.

    Upstream is pinned, so its side is kept until the scenario's file, this one or an input changes.
    """
    sources = [Path(__file__), Path(inspect.getsourcefile(scenario))]
    key = repr([abi, scenario.__qualname__, *map(fingerprint, [*sources, *inputs])])
    kept = peers.CACHE / "upstream-answers" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    if not kept.exists():
        answer = json.dumps(scenario(Library(abi, ours=False), *inputs))
        kept.parent.mkdir(exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_text(answer)
        partial.rename(kept)
    return json.loads(json.dumps(scenario(Library(abi, ours=True), *inputs))), json.loads(kept.read_text())


def fingerprint(value):
    return digest(value) if isinstance(value, Path) else value


@cache
def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compile_program(output, *arguments, compiler="cc"):
    peers.call(compiler, *arguments, "-o", output)
    return output


@cache
def log_drain():
    source = Path(__file__).with_name("clients") / "drain_log.c"
    return compile_program(peers.ROOT / "target/drain_log.so", "-shared", "-fPIC", "-Wall", "-Werror", source)


def distance(ours, theirs):
    """The relative L2 distance between two arrays of the same shape."""
    ours, theirs = np.array(ours), np.array(theirs)
    assert ours.shape == theirs.shape and ours.size > 0
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
