"""Programs built from source: our examples, and upstream's against its headers or our installation alone."""

import os
import shutil
import subprocess
from pathlib import Path

import peers
import pytest
from libraries import Library, both, compile_program

OURS = Library("1.0", ours=True)
PROMPT = "The days of the week are Monday, Tuesday,"
TURNS = "What is the capital of France?\nWhat is the capital of Italy?\n"
GREEDY = Path(__file__).parent / "clients/greedy.c"
INSTALLED = {"PKG_CONFIG_PATH": str(peers.STAGE / "lib/pkgconfig")}


def pkg_config():
    command = ["pkg-config", "--cflags", "--libs", "llama"]
    return subprocess.check_output(command, env=os.environ | INSTALLED, text=True).split()


def run_on(library, *command, **options):
    """Runs a program that has no RPATH, as a user who swaps the library's folder would."""
    env = {"LD_LIBRARY_PATH": str(library.path.parent)} | options.pop("env", {})
    return library.run(*command, env=env, launch=False, **options)


def on_both(*command, **options):
    """The stdout of one binary on our library and on upstream's."""
    (ours, log), (theirs, _) = (run_on(Library("1.0", ours), *command, **options) for ours in [True, False])
    assert "Hearth" in log
    return ours, theirs


def c_example(name, folder):
    source = peers.ROOT / "examples-c" / f"{name}.c"
    return compile_program(folder / name, "-std=c11", "-Wall", "-Wextra", "-Werror", source, *pkg_config(), "-lm")


def test_c_simple(model, tmp_path):
    ours, theirs = on_both(c_example("simple", tmp_path), model, TURNS.splitlines()[0], "7")
    assert "Paris" in theirs
    assert ours == theirs


def test_c_chat(model, tmp_path):
    ours, theirs = on_both(c_example("chat", tmp_path), model, "7", stdin=TURNS)
    assert "Paris" in theirs and "Rome" in theirs
    assert ours == theirs


def test_c_parallel(model, tmp_path):
    ours, theirs = on_both(c_example("parallel", tmp_path), model, "6", PROMPT, "1, 2, 3, 4,", "January, February,")
    assert "Wednesday" in theirs and "March" in theirs
    assert ours == theirs


def test_c_embeddings(model, tmp_path):
    outputs = on_both(c_example("embeddings", tmp_path), model, "A cat sleeps.", "A dog sleeps.", "x = sqrt(y)")
    ours, theirs = ([float(line.split()[0]) for line in output.splitlines()] for output in outputs)
    assert theirs[0] > theirs[1] > theirs[2]
    assert ours == pytest.approx(theirs, abs=0.002)


@pytest.mark.slow
def test_go(model, tmp_path):
    env = INSTALLED | {"CGO_ENABLED": "1", "CC": "cc", "GOCACHE": str(peers.CACHE / "go-build"), "GOTOOLCHAIN": "local"}
    build = [peers.go(), "build", "-buildvcs=false", "-o", tmp_path / "simple", "."]
    subprocess.run(build, cwd=peers.ROOT / "examples-go", env=os.environ | env, check=True)
    ours, theirs = on_both(tmp_path / "simple", "-n", "8", model, PROMPT)
    assert "Wednesday" in theirs
    assert ours == theirs


@pytest.mark.slow
def test_csharp(model, tmp_path):
    project = shutil.copytree(peers.ROOT / "examples-csharp", tmp_path / "project")
    env = {"DOTNET_CLI_HOME": str(tmp_path), "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    env |= dict.fromkeys(["DOTNET_CLI_TELEMETRY_OPTOUT", "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE"], "true")
    env["DOTNET_GENERATE_ASPNET_CERTIFICATE"] = "false"
    build = [peers.dotnet(), "build", project, "--disable-build-servers", "-o", tmp_path / "out"]
    subprocess.run(build, env=os.environ | env, check=True)
    ours, theirs = on_both(peers.dotnet(), tmp_path / "out/Simple.dll", model, PROMPT, "8")
    assert "Wednesday" in theirs
    assert ours == theirs


def upstream_example(name, folder, flags):
    source = peers.upstream_source() / "examples" / name / f"{name}.cpp"
    wrapped = "-Wl,--wrap=llama_sampler_init_min_p,--wrap=llama_sampler_init_dist"
    greedy = ["-x", "c", GREEDY, "-x", "none", wrapped]
    return compile_program(folder / name, source, *greedy, *flags, compiler="c++")


def converse(library, program, model):
    """What simple or simple-chat prints. Upstream's folder supplies only ggml when the library is ours."""
    folders = os.pathsep.join([str(library.path.parent), str(library.programs)])
    if program.name.endswith("chat"):
        return run_on(library, program, "-m", model, "-c", "256", stdin=TURNS, env={"LD_LIBRARY_PATH": folders})[0]
    return run_on(library, program, "-m", model, "-n", "10", PROMPT, env={"LD_LIBRARY_PATH": folders})[0]


@pytest.mark.parametrize("name", ["simple", "simple-chat"])
def test_upstream_example(name, model, tmp_path):
    def scenario(library, name, model, _greedy):
        flags = [*library.includes, f"-L{library.programs}", "-lllama", "-lggml", "-lggml-base"]
        return converse(library, upstream_example(name, tmp_path, flags), model)

    ours, theirs = both("1.0", scenario, name, model, GREEDY)
    assert "Wednesday" in theirs or "Rome" in theirs
    assert ours == theirs
    assert converse(OURS, upstream_example(name, tmp_path, pkg_config()), model) == theirs


def test_upstreams_cmake_example_builds_from_our_package(model, tmp_path):
    source = peers.upstream_source() / "examples/simple-cmake-pkg"
    peers.call("cmake", "-S", source, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={peers.STAGE}")
    peers.call("cmake", "--build", tmp_path)
    stdout, _ = OURS.run(tmp_path / "llama-simple-cmake-pkg", "-m", model, "-n", "4", PROMPT, launch=False)
    assert "Wednesday" in stdout
