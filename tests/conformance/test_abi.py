"""Our libraries and headers against upstream's: symbols, struct layouts, defaults, enums and prototypes."""

import re
import resource
import subprocess
from pathlib import Path

import peers
import pytest
import releases
import versions
from libraries import ABIS, TIMEOUT, Library, compile_program

OUR_HEADERS = [f"-I{peers.STAGE / 'include'}"]
CLIENTS = Path(__file__).with_name("clients")


@pytest.fixture(params=[*ABIS, "0.9.0", *(pytest.param(it, marks=pytest.mark.slow) for it in [*releases.BUILDS][:-1])])
def row(request):
    """A version of which a real build is to be had."""
    return request.param


def capped():
    """Limits a child to 60 s of CPU and 1 GiB."""
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def output(*command, stdin=None):
    options = {"text": True, "capture_output": True, "preexec_fn": capped, "timeout": TIMEOUT}
    return subprocess.run(command, input=stdin, check=True, **options).stdout


def exports(library):
    return set(output("nm", "-D", "--defined-only", "--format=just-symbols", *library.files).split())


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


def replacement(library):
    return Path(subprocess.check_output([peers.HEARTH, "library", library], text=True).strip())


def linked_to(library):
    return [*library.includes, library.path, f"-Wl,-rpath,{library.path.parent}", "-Wl,--allow-shlib-undefined"]


def test_exports_are_the_listed_ones(row):
    ours, theirs, listed = exports(Library(row, ours=True)), exports(Library(row, ours=False)), versions.symbols(row)
    assert {name for name in theirs if name.startswith("llama_")} <= listed <= ours
    # Another row spans builds with fewer and with more functions.
    if row in ABIS:
        additions = set(re.findall(r"\b(hearth_\w+)\(", (peers.STAGE / "include/hearth.h").read_text()))
        assert {name for name in ours if not name.startswith("libhearth_entry_points_")} == listed | additions
        assert listed <= theirs


def test_soname_and_dependencies(abi):
    library = Library(abi, ours=True)
    dynamic = output("readelf", "-d", library.path)
    assert f"soname: [{library.path.name}]" in dynamic
    needed = set(re.findall(r"Shared library: \[([a-z_]+)", dynamic))
    assert needed <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "ld"}


def test_every_default_is_upstreams(row, tmp_path):
    """Each field is read through upstream's header, so this checks the libraries' layouts as well."""
    theirs = Library(row, ours=False)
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
    assert Library(row, ours=True).run(report, preexec_fn=capped)[0].split("\n") == expected


def test_every_row_has_a_real_build_or_is_known_to_lack_one():
    assert set(versions.names()) == {*ABIS, *releases.BUILDS, "b10105", "b10273"}


def test_structs_have_upstreams_sizes_and_offsets(row, tmp_path):
    includes = Library(row, ours=False).includes
    fields, statements = structs(header(includes)), []
    for struct, (size, places) in versions.layouts(row).items():
        assert list(places) == fields.pop(struct)
        statements.append(f"sizeof(struct {struct}) == {size}")
        for field, (offset, length) in places.items():
            statements += [
                f"offsetof(struct {struct}, {field}) == {offset}",
                f"sizeof ((struct {struct} *)0)->{field} == {length}",
            ]
    program(tmp_path, [f'_Static_assert({claim}, "");' for claim in statements], *includes)

    # All other structs must be as in 1.0. The sampler table only grew at its end, and Hearth reads no further.
    reference = structs(header(Library("1.0", ours=False).includes))
    table = fields.pop("llama_sampler_i")
    assert table == reference["llama_sampler_i"][: len(table)]
    assert fields == {name: reference[name] for name in fields}


def test_hearth_tells_the_version_from_the_library(row):
    assert replacement(Library(row, ours=False).path) == Library(row, ours=True).path.parent


def test_each_of_our_libraries_passes_for_its_version():
    for path in (Library(name, ours=True).path for name in versions.names()):
        assert replacement(path) == path.parent


def test_the_same_calls_give_the_same_results(row, model, tmp_path):
    """Through that version's header, and by way of every export that the adapter has for its structs."""
    theirs = Library(row, ours=False)
    flags = ["-std=c11", "-Wall", "-Werror", "-Wno-deprecated-declarations", *linked_to(theirs), "-ldl"]
    declared = prototypes(row)
    flags += ["-DOLD_SAMPLER_ARGUMENTS"] * ("n_ctx_train" in declared["llama_sampler_init_dry"])
    client = compile_program(tmp_path / "client", CLIENTS / "any_version.c", *flags)
    expected = theirs.run(client, model, theirs.path.parent)[0]
    assert "Paris" in expected
    assert Library(row, ours=True).run(client, model, theirs.path.parent)[0] == expected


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


def test_every_function_survives_null_and_zero(row, tmp_path):
    statements = []
    for name, declaration in prototypes(row).items():
        parameters = re.search(r"\((.*)\)", declaration, re.DOTALL)[1].split(",")
        types = [re.sub(r"\w+\s*$", "", parameter) for parameter in parameters if parameter != "void"]
        statements.append(f'{name}({", ".join(f"({kind}){{0}}" for kind in types)}); puts("{name}");')
    caller = program(tmp_path, statements, "-w", *linked_to(Library(row, ours=False)))
    assert Library(row, ours=True).run(caller)[0].split() == list(prototypes(row))
