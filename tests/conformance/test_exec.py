"""What `hearth exec` refuses. The other tests start upstream's programs through it."""

import subprocess

import peers
import pytest
from libraries import Library, compile_program

FIXTURE = peers.ROOT / "tests/fixtures/llama.powerinfer.gguf"


def refusal(*arguments):
    result = subprocess.run([peers.HEARTH, "exec", *arguments], check=False, capture_output=True, text=True)
    assert result.returncode != 0 and "started" not in result.stdout
    return result.stderr


def program_with_own_library(folder, soname, function):
    """A program that needs `function` from a libllama whose default parameters are all zero."""
    defaults = "struct params { int words[40]; } llama_model_default_params(void) { return (struct params){0}; }"
    (folder / "library.c").write_text(f"{defaults}\nvoid {function}(void) {{}}\n")
    (folder / "main.c").write_text(
        f'#include <stdio.h>\nvoid {function}(void);\nint main(void) {{ puts("started"); {function}(); }}\n'
    )
    library = compile_program(folder / soname, "-shared", "-fPIC", f"-Wl,-soname,{soname}", folder / "library.c")
    return compile_program(folder / "main", folder / "main.c", library, f"-Wl,-rpath,{folder}")


@pytest.mark.parametrize(
    ("soname", "function", "reason"),
    [
        ("libllama.so.2", "llama_backend_init", "it needs libllama.so.2"),
        ("libllama.so", "llama_backend_init", "it needs libllama.so."),
        ("libllama.so.0", "llama_backend_init", "structs are not b9222's"),
        ("libllama.so.1", "llama_from_the_future", "does not serve: llama_from_the_future"),
    ],
)
def test_other_versions_are_refused(tmp_path, soname, function, reason):
    assert reason in refusal("--", program_with_own_library(tmp_path, soname, function))


def test_mistakes_are_named(tmp_path):
    simple = peers.upstream_bin() / "llama-simple"
    assert "does not link libllama" in refusal("--", "echo", "started")
    assert "not on PATH" in refusal("--", "no-such-program")
    assert "not the version in --abi" in refusal("--abi", "b9222", "--", simple)
    assert "make install" in refusal("--lib-dir", tmp_path, "--", simple)


def test_a_link_on_path_runs_in_spite_of_rpath(abi, tmp_path):
    library = Library(abi, ours=True)
    (tmp_path / "linked").symlink_to(library.programs / "llama-simple")
    _, log = library.run("linked", "-m", FIXTURE, "-n", "2", "ab", env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert "decoded" in log
