"""What `hearth exec` refuses, and how it finds the version. The other tests start upstream's programs through it."""

import shutil
import subprocess
import sys

import peers
import pytest
import text_api
from libraries import Library, compile_program

FIXTURE = peers.ROOT / "tests/fixtures/llama.powerinfer.gguf"


def refusal(*arguments):
    result = subprocess.run([peers.HEARTH, "exec", "--strict", *arguments], check=False, capture_output=True, text=True)
    assert result.returncode != 0 and "started" not in result.stdout
    return result.stderr


def succeeds(*arguments, command=peers.HEARTH):
    result = subprocess.run(
        [command, "exec", *arguments], check=False, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout, result.stderr


def program_with_own_library(folder, soname, function, has_structs=True, extra=""):
    """A program that needs `function` from a libllama whose default parameters are all zero."""
    makers = ["model_default_params", "context_default_params", "model_quantize_default_params", "perf_context"]
    source = ["struct params { int words[40]; };", f"void {function}(void) {{}}", extra]
    source += [f"struct params llama_{name}(void) {{ return (struct params){{0}}; }}" for name in makers if has_structs]
    (folder / "library.c").write_text("\n".join(source))
    (folder / "main.c").write_text(
        f'#include <stdio.h>\nvoid {function}(void);\nint main(void) {{ puts("started"); {function}(); }}\n'
    )
    library = compile_program(folder / soname, "-shared", "-fPIC", f"-Wl,-soname,{soname}", folder / "library.c")
    return compile_program(folder / "main", folder / "main.c", library, f"-Wl,-rpath,{folder}")


@pytest.mark.parametrize(
    ("soname", "function", "reason"),
    [
        ("libllama.so.2", "llama_backend_init", "it needs libllama.so.2"),
        ("libllama.so", "llama_backend_init", "structs Hearth does not know"),
        ("libllama.so.0", "llama_backend_init", "structs Hearth does not know"),
        ("libllama.so.1", "llama_backend_init", "structs Hearth does not know"),
        ("libllama.so.1", "llama_from_the_future", "does not serve: llama_from_the_future"),
    ],
)
def test_other_versions_are_refused(tmp_path, soname, function, reason):
    program = program_with_own_library(tmp_path, soname, function, has_structs="future" not in function)
    assert reason in refusal("--", program)
    # Otherwise the program runs on its own library, also behind a script and with a version that is not its own.
    for words in [[], ["sh", "-c", '"$0"'], ["--abi", "b9222", "--", "sh", "-c", '"$0"']]:
        stdout, stderr = succeeds(*words, program)
        assert stdout == "started\n" and stderr.count("runs on its own library") == 1
        assert reason in stderr or "--abi" in words
    assert "cannot run" in refusal("--abi", "b9222", "--", "sh", "-c", '"$0"', program)


def test_a_library_that_crashes_when_examined_is_left_alone(tmp_path):
    crash = "void llama_model_default_params(void) { __builtin_trap(); }"
    program = program_with_own_library(tmp_path, "libllama.so.0", "llama_backend_init", has_structs=False, extra=crash)
    stdout, stderr = succeeds(program)
    assert stdout == "started\n" and "crashed" in stderr


def test_a_library_with_ollamas_patches_is_left_alone(tmp_path):
    patch = "void _ZN19llama_ollama_compat18translate_metadataEv(void) {}"
    program = program_with_own_library(tmp_path, "libllama.so.1", "llama_backend_init", has_structs=False, extra=patch)
    stdout, stderr = succeeds("sh", "-c", '"$0"', program)
    assert stdout == "started\n" and "is Ollama's" in stderr


def test_a_library_with_a_new_function_is_left_to_a_binding_that_might_want_it(tmp_path):
    program_with_own_library(tmp_path, "libllama.so.1", "llama_from_the_future", has_structs=False)
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).llama_from_the_future"
    _, stderr = succeeds(sys.executable, "-c", script, tmp_path / "libllama.so.1")
    assert "does not serve: llama_from_the_future" in stderr


def test_an_audited_program_has_room_for_thread_local_variables(tmp_path):
    (tmp_path / "library.c").write_text("__thread char room[6000]; char *get(void) { return room; }")
    (tmp_path / "main.c").write_text("char *get(void); int main(void) { return *get(); }")
    library = compile_program(
        tmp_path / "tls.so", "-shared", "-fPIC", "-ftls-model=initial-exec", tmp_path / "library.c"
    )
    assert succeeds(compile_program(tmp_path / "main", tmp_path / "main.c", library))[0] == ""


def test_a_child_gets_the_library_of_its_own_version(abi, tmp_path):
    (tmp_path / "parent.c").write_text(
        '#include "llama.h"\n#include <unistd.h>\n'
        "int main(int count, char **words, char **variables) {"
        " puts(llama_print_system_info()); fflush(stdout); return execve(words[1], words + 1, variables); }"
    )
    theirs = Library(abi, ours=False)
    flags = [*theirs.includes, theirs.path, f"-Wl,-rpath,{theirs.path.parent}", "-Wl,--allow-shlib-undefined"]
    parent = compile_program(tmp_path / "parent", tmp_path / "parent.c", *flags)
    other = Library("b9222" if abi == "1.0" else "1.0", ours=False)
    stdout, log = succeeds(parent, other.programs / "llama-simple", "-m", FIXTURE, "-n", "2", "ab")
    assert "Hearth" in stdout and "sparse llama" in log and "decoded" in log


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


def test_the_version_is_found_through_a_script_or_an_interpreter(abi):
    theirs = Library(abi, ours=False)
    _, log = succeeds("sh", "-c", '"$@"', "sh", theirs.programs / "llama-simple", "-m", FIXTURE, "-n", "2", "ab")
    assert "sparse llama" in log and "decoded" in log
    script = (
        "import ctypes, sys; call = ctypes.CDLL(sys.argv[1]).llama_print_system_info; call.restype = ctypes.c_char_p"
    )
    assert "Hearth" in succeeds(sys.executable, "-c", f"{script}; print(call())", theirs.path)[0]


@pytest.mark.parametrize("name", ["a b", "a:b", "$LIB"])
def test_an_installation_under_any_path(name, tmp_path):
    hearth = shutil.copytree(peers.STAGE, tmp_path / name, symlinks=True) / "bin" / "hearth"
    # A thin adapter has to find the rest of Hearth.
    (tmp_path / "main.c").write_text('#include "llama.h"\nint main(void) { puts(llama_print_system_info()); }')
    theirs = Library("0.9.0", ours=False)
    flags = [*theirs.includes, theirs.path, f"-Wl,-rpath,{theirs.path.parent}"]
    adapted = compile_program(tmp_path / "main", tmp_path / "main.c", *flags)
    for words in [[], ["sh", "-c", '"$@"; exit', "sh"]]:
        assert "Hearth" in succeeds(*words, adapted, command=hearth)[0]
        simple = peers.upstream_bin() / "llama-simple"
        assert "sparse llama" in succeeds(*words, simple, "-m", FIXTURE, "-n", "2", "ab", command=hearth)[1]


def test_a_model_that_hearth_refuses_is_left_to_the_programs_own_library(tmp_path):
    model = text_api.write_vocab(tmp_path / "model.gguf", {"model": "none"}, {"general.architecture": "rwkv7"})
    command = ["--abi", "1.0", "--", "sh", "-c", 'echo "[$LD_AUDIT]"', "sh", "-m", model]
    assert "rwkv7" in refusal(*command)
    stdout, stderr = succeeds(*command)
    assert stdout == "[]\n" and "rwkv7" in stderr and len(stderr.splitlines()) == 1
    # Also where only the script knows the model.
    program = program_with_own_library(tmp_path, "libllama.so.1", "llama_backend_init", has_structs=False)
    stdout, stderr = succeeds("sh", "-c", '"$0" -m "$1"', program, model)
    assert stdout == "started\n" and stderr.count("runs on its own library") == 1 and "rwkv7" in stderr


def test_a_stated_version_serves_a_program_that_has_no_library(abi):
    script = "import ctypes, sys; print(hasattr(ctypes.CDLL(sys.argv[1]), 'hearth_version'))"
    assert succeeds("--abi", abi, "--", sys.executable, "-c", script, Library(abi, ours=True).path.name)[0] == "True\n"
