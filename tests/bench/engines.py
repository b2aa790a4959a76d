"""Runs client.c on Hearth's library or on upstream's, and proves which of them answered."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import peers

BUILD = peers.ROOT / "target" / "bench"
AUTO, FLASH_OFF, FLASH_ON = -1, 0, 1
CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
# The input is real text, from upstream's pinned source tree: random tokens would not route or attend as text does.
TEXT_FILES = ["SECURITY.md", "docs/speculative.md", "docs/autoparser.md"]


def compile_c(name, flags):
    source, program = Path(__file__).with_name(f"{name}.c"), BUILD / name
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        BUILD.mkdir(parents=True, exist_ok=True)
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", program, *flags], check=True)
    return program


@cache
def client():
    """Built against upstream's header and library, with no search path of its own."""
    source, libraries = peers.upstream_source(), peers.upstream_bin()
    headers = [f"-I{folder}" for folder in (source / "include", source / "ggml" / "include", peers.ROOT / "include")]
    return compile_c("client", [*headers, f"-L{libraries}", f"-Wl,-rpath-link,{libraries}", "-lllama", "-ldl"])


@cache
def text():
    path = client().with_name("text.txt")
    path.write_bytes(b"\n".join((peers.upstream_source() / name).read_bytes() for name in TEXT_FILES))
    return path


class Engine:
    """A client process that holds one model on one side, "hearth" or "upstream"."""

    def __init__(self, side, model, threads=2, cells=512, sequences=1, cache_type="f16", cpus=None, **more):
        """`more` may give one of the client's `option`s, and `settings` for its environment."""
        self.side = side
        folder = {"hearth": peers.STAGE / "lib", "upstream": peers.upstream_bin()}[side]
        command = [client(), model, text(), threads, cells, sequences, CACHE_TYPES[cache_type], more.get("option", "")]
        if cpus:
            command = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command]
        environment = {**os.environ, **more.get("settings", {}), "LD_LIBRARY_PATH": str(folder)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes)
        library, description = self.read(), self.read()
        if Path(library).resolve().parent != folder.resolve() or ("Hearth" in description) != (side == "hearth"):
            self.close()
            raise RuntimeError(f"expected {side} in {folder}, but {library} answered: {description}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.communicate()

    def read(self):
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"the client ended on {self.side} with status {self.process.wait()}")
        return line.rstrip("\n")

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return json.loads(self.read())

    def run(self, depth, count, step, flash=AUTO):
        """Times `count` tokens of each sequence, `step` a call, after `depth` tokens of context."""
        return self.ask("run", flash, depth, count, step)

    def runner(self, *arguments):
        return lambda: self.run(*arguments)
