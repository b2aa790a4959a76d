"""Our libraries and headers against upstream's: symbols, struct layouts, defaults, enums and prototypes."""

import re
import resource
import subprocess

import peers
import pytest
from libraries import TIMEOUT, Library, compile_program

OUR_HEADERS = [f"-I{peers.STAGE / 'include'}"]
CRATES = {"1.0": "v1", "b9222": "b9222"}


def capped():
    """Limits a child to 60 s of CPU and 1 GiB."""
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def output(*command, stdin=None):
    options = {"text": True, "capture_output": True, "preexec_fn": capped, "timeout": TIMEOUT}
    return subprocess.run(command, input=stdin, check=True, **options).stdout


def exports(library):
    return set(output("nm", "-D", "--defined-only", "--format=just-symbols", library.path).split())


def header(includes, *flags):
    return output("cc", "-E", "-P", *flags, *includes, "-", stdin='#include "llama.h"\n')


def structs(text):
    """The field names of every llama_* struct, with those of an anonymous union among them."""
    text = re.sub(r"union\s*\{([^}]*)\};", r"\1", text)
    found = {}
    for name, body in re.findall(r"struct\s+(llama_\w+)\s*\{([^}]*)\}", text):
        fields = [re.search(r"\(\*(\w+)\)|(\w+)(?:\[\d+\])?\s*$", field) for field in body.split(";")[:-1]]
        found[name] = [field[1] or field[2] for field in fields]
    return found


def prototypes(abi):
    """Upstream's declaration of each function, by name."""
    text = header([*Library(abi, ours=False).includes, "-DLLAMA_SHARED"])
    text = re.sub(r"__attribute__\(\(deprecated\(\".*?\"\)\)\)", "", text)
    found = re.findall(r'visibility \("default"\)\)\)([^;(]*?\b(llama_\w+)\s*\([^;]*;)', text)
    return {name: declaration for declaration, name in found}


def program(folder, statements, *flags):
    source = folder / "report.c"
    source.write_text('#include "llama.h"\nint main(void) {\n' + "\n".join(statements) + "\n}\n")
    return compile_program(folder / "report", source, *flags)


def linked_to(library):
    return [*library.includes, library.path, f"-Wl,-rpath,{library.path.parent}", "-Wl,--allow-shlib-undefined"]


def test_exports_are_the_pinned_list_plus_hearth_h(abi):
    ours, theirs = exports(Library(abi, ours=True)), exports(Library(abi, ours=False))
    pinned = set((peers.ROOT / "src/abi" / CRATES[abi] / "exports.txt").read_text().split())
    additions = set(re.findall(r"\b(hearth_\w+)\(", (peers.STAGE / "include/hearth.h").read_text()))
    assert ours == pinned | additions
    assert {name for name in theirs if name.startswith("llama_")} <= pinned <= theirs


def test_soname_and_dependencies(abi):
    library = Library(abi, ours=True)
    dynamic = output("readelf", "-d", library.path)
    assert f"soname: [{library.path.name}]" in dynamic
    needed = set(re.findall(r"Shared library: \[([a-z_]+)", dynamic))
    assert needed <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "ld"}


def test_every_default_is_upstreams(abi, tmp_path):
    """Each field is read through upstream's header, so this checks the libraries' layouts as well."""
    theirs = Library(abi, ours=False)
    fields = structs(header(theirs.includes))
    statements = []
    for kind in ["model", "context", "sampler_chain", "model_quantize"]:
        struct = f"llama_{kind}_params"
        statements.append(f"struct {struct} {kind} = llama_{kind}_default_params();")
        for field in fields[struct]:
            statements.append(f'printf("\\n{kind}.{field} ");')
            byte = f"((unsigned char *)&{kind}.{field})[i]"
            statements.append(f'for (size_t i = 0; i < sizeof {kind}.{field}; i++) printf("%02x", {byte});')
    report = program(tmp_path, statements, *linked_to(theirs))
    expected = theirs.run(report)[0].split("\n")
    assert len(expected) > 60
    assert Library(abi, ours=True).run(report, preexec_fn=capped)[0].split("\n") == expected


def test_b9222_structs_have_upstreams_sizes_and_offsets(tmp_path):
    """There is no header for this version, so its crate asserts the layouts while it compiles."""
    includes = Library("b9222", ours=False).includes
    fields = structs(header(includes))
    asserted = re.findall(r"(llama_\w+) = (\d+) \{([^}]*)\}", (peers.ROOT / "src/abi/b9222/layout.rs").read_text())
    statements = []
    for struct, size, body in asserted:
        offsets = dict(re.findall(r"(\w+): (\d+)", body))
        assert list(offsets) == fields[struct]
        statements.append(f'_Static_assert(sizeof(struct {struct}) == {size}, "");')
        statements += [f'_Static_assert(offsetof(struct {struct}, {f}) == {at}, "");' for f, at in offsets.items()]
    program(tmp_path, statements, *includes)

    # All its other structs are the shared crate's, so they must not have changed in 1.0.
    reference = structs(header(Library("1.0", ours=False).includes))
    shared = {name: members for name, members in fields.items() if name not in [struct for struct, *_ in asserted]}
    # The sampler table only grew at its end, and Hearth never reads that far.
    assert reference["llama_sampler_i"][:10] == shared.pop("llama_sampler_i")
    assert shared == {name: reference[name] for name in shared}


def test_our_header_has_upstreams_layouts_and_constants(tmp_path):
    includes = Library("1.0", ours=False).includes
    text = header(includes)
    values = []
    for struct, fields in structs(text).items():
        values += [f"sizeof(struct {struct})", f"_Alignof(struct {struct})"]
        for field in fields:
            values += [f"offsetof(struct {struct}, {field})", f"sizeof ((struct {struct} *)0)->{field}"]
    values += re.findall(r"\b(?:LLAMA|GGML_TYPE|GGML_LOG_LEVEL|GGML_NUMA_STRATEGY)_[A-Z0-9_]+\b", text)
    # These describe upstream's state files; ours have a format of their own.
    macros = re.findall(r"#define (LLAMA_\w+) \S", header(includes, "-dM"))
    values += [macro for macro in macros if not re.search("MAGIC|VERSION", macro)]
    statements = [f'printf("{value} = %lld\\n", (long long)({value}));' for value in values]
    theirs, ours = (output(program(tmp_path, statements, *flags)).splitlines() for flags in [includes, OUR_HEADERS])
    assert len(theirs) > 500
    assert ours == theirs


def test_our_header_has_upstreams_prototypes(tmp_path):
    """C refuses a second declaration of a function unless its type is the same."""
    declarations = prototypes("1.0")
    assert len(declarations) == 240
    source = tmp_path / "prototypes.c"
    uses = "".join(f"void (*use_{name})(void) = (void (*)(void)){name};\n" for name in declarations)
    source.write_text('#include "llama.h"\n' + uses + "\n".join(declarations.values()))
    assert output("cc", "-fsyntax-only", "-Wall", "-Werror", *OUR_HEADERS, source) == ""


@pytest.mark.parametrize(("language", "standard"), [("c", "c11"), ("c++", "c++11")])
def test_each_header_compiles_alone(language, standard):
    for path in (peers.STAGE / "include").glob("*.h"):
        if language == "c++" or path.name != "llama-cpp.h":
            flags = ["-x", language, f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", *OUR_HEADERS]
            assert output("cc", "-fsyntax-only", *flags, "-", stdin=f"#include <{path.name}>\n") == ""


def test_every_function_survives_null_and_zero(abi, tmp_path):
    statements = []
    for name, declaration in prototypes(abi).items():
        parameters = re.search(r"\((.*)\)", declaration, re.DOTALL)[1].split(",")
        types = [re.sub(r"\w+\s*$", "", parameter) for parameter in parameters if parameter != "void"]
        statements.append(f'{name}({", ".join(f"({kind}){{0}}" for kind in types)}); puts("{name}");')
    caller = program(tmp_path, statements, "-w", *linked_to(Library(abi, ours=False)))
    assert Library(abi, ours=True).run(caller)[0].split() == list(prototypes(abi))
