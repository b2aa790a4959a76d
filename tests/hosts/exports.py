"""Every export's signature, read from the C layer's source, as ctypes. Each ABI gets its own structs."""

import ctypes as c
import re
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Some tests import this file in a Python that pytest has not set up.
sys.path.append(str(ROOT / "tests/tools"))
import versions

SCALARS = {"bool": c.c_bool, "f32": c.c_float, "f64": c.c_double, "usize": c.c_size_t}
SCALARS |= {"i32": c.c_int32, "u32": c.c_uint32, "i64": c.c_int64, "u64": c.c_uint64}
FUNCTION = r'#\[unsafe\((?:no_mangle|export_name = "(\w+)")\)\]\s*pub [^(]*? fn (\w+)\(([^)]*)\)(?: -> ([^{]+))? \{'
RETURNS_OBJECT = r'"(_Z\w+)"\s*=>\s*fn (\w+)\(([^)]*)\)'
ALIAS = r'(?m)^    "(llama_\w+)" =\s+(llama_\w+)\('
RETIRED_FIELDS = {"use_mmap": "bool", "use_direct_io": "bool", "use_mlock": "bool", "defrag_thold": "f32"}


class CxxObject(c.Structure):
    """Large enough to be returned through a hidden pointer, as a C++ object is."""

    _fields_ = [("words", c.c_uint64 * 16)]


def members(text):
    """The (name, type) pairs of a list of parameters or fields."""
    return [(name, kind.strip()) for name, kind in re.findall(r"(\w+): ([^,]+)", text)]


class Abi:
    def __init__(self, name):
        self.name = name
        version, crate = ("1.0", "abi/v1") if name == "v1" else (name, "abi/adapter")
        paths = [path for folder in ["capi", crate] for path in sorted((ROOT / "src" / folder).rglob("*.rs"))]
        # Only the thin adapters have later.rs.
        source = re.sub(r"//.*", "", "".join(path.read_text() for path in paths if path.name != "later.rs"))
        self.aliases = dict(re.findall(r"pub type (\w+) =\s*([^;]+);", source))
        self.aliases |= dict.fromkeys(re.findall(r"enum (\w+) \{", source), "i32")
        self.structs = {name: members(body) for name, body in re.findall(r"pub struct (\w+) \{([^}]*)\}", source)}
        for struct, (_, fields) in versions.layouts(version).items():
            kinds = dict(self.structs[struct]) | RETIRED_FIELDS
            self.structs[struct] = [(field, kinds[field]) for field in fields]
            self.aliases.pop(struct, None)
        # By linker symbol: the plain name, the parameters and the result.
        self.functions = {
            symbol or name: (name, members(parameters), result)
            for symbol, name, parameters, result in re.findall(FUNCTION, source)
        }
        for symbol, function, parameters in re.findall(RETURNS_OBJECT, source):
            self.functions[symbol] = (function, members(parameters), "object")
        self.functions |= {old: self.functions[new] for old, new in re.findall(ALIAS, source)}
        self.pinned = versions.symbols(version)
        self.ctype = cache(self.ctype)

    def resolve(self, kind):
        kind = re.sub(r"\w+::", "", kind)
        return self.resolve(self.aliases[kind]) if kind in self.aliases else kind

    def ctype(self, kind):
        if not kind:
            return None
        if kind != self.resolve(kind):
            return self.ctype(self.resolve(kind))
        if kind.startswith(("*", "Option<")):
            return c.c_void_p
        if kind in self.structs:
            fields = [(name, self.ctype(field)) for name, field in self.structs[kind]]
            return type(kind, (c.Structure,), {"_fields_": fields})
        return CxxObject if kind == "object" else SCALARS[kind]


ABIS = {name: Abi(name) for name in ["v1", "b9222"]}
