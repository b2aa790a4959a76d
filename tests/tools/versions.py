"""The table of served versions (src/abi/versions) and their symbols (src/abi/exports.txt)."""

import os
import subprocess
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@cache
def table():
    """`make stage` and `make samples` both build the program that prints it."""
    program = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples/versions"
    return [line.split() for line in subprocess.check_output([program], text=True).splitlines()]


def names():
    """Oldest first."""
    return [name for kind, name, *_ in table() if kind == "version"]


def layouts(version):
    """For each struct that differs between versions: its size, and each field's offset and size."""
    found = {}
    for struct, size, *fields in (rest for kind, name, *rest in table() if (kind, name) == ("struct", version)):
        fields = [field.split(":") for field in fields]
        found[struct] = int(size), {name: (int(offset), int(length)) for name, offset, length in fields}
    return found


def symbols(version):
    lines = [line.split() for line in (ROOT / "src/abi/exports.txt").read_text().splitlines() if line[0] != "#"]
    place = names().index
    return {symbol for symbol, first, last in lines if place(first) <= place(version) <= place(last)}
