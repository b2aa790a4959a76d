"""The wheel and the archive as a user gets them: with an empty home, and with no Rust or compiler on the PATH."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
from pathlib import Path

import peers
import pytest
import releases

WHEEL, ARCHIVE = (Path(os.environ[f"HEARTH_TEST_{name}"]) for name in ["WHEEL", "ARCHIVE"])
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def environment(home):
    network = {name: value for name, value in os.environ.items() if re.match("HF_|SSL_|.*_PROXY", name.upper())}
    (home / "tools").mkdir()
    (home / "tools/ldd").symlink_to(shutil.which("ldd"))
    return network | {"HOME": str(home), "PATH": f"{home}/.local/bin:{home}/tools"}


@pytest.fixture(scope="module")
def run(environment, home):
    def run(*command):
        options = {"env": environment, "cwd": home, "stdin": subprocess.DEVNULL, "timeout": 600}
        result = subprocess.run([str(word) for word in command], check=False, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    return run


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    peers.call(sys.executable, "-m", "venv", folder)
    peers.call(folder / "bin/pip", "install", "--quiet", "auditwheel==6.8.2", "uv==0.14.0")
    return folder / "bin"


@pytest.fixture(scope="module")
def python(run, home):
    """The interpreter of an environment into which pip has installed the wheel."""
    run(sys.executable, "-m", "venv", "venv")
    run(home / "venv/bin/pip", "install", "--no-index", WHEEL)
    return home / "venv/bin/python"


@pytest.fixture(scope="module")
def unpacked(home):
    with tarfile.open(ARCHIVE) as files:
        files.extractall(home, filter="data")
    return home / ARCHIVE.name.removesuffix(".tar.gz")


def test_the_wheel_keeps_to_its_tag(tools):
    report = " ".join(subprocess.check_output([tools / "auditwheel", "show", WHEEL], text=True).split())
    assert int(re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', report)[1]) <= 28


def test_pip_then_one_command(python, run):
    assert "Paris" in run(python.with_name("hearth"), "run", MODEL, QUESTION, "--temp", "0")


def test_uv_then_one_command(tools, run):
    run(tools / "uv", "tool", "install", "--offline", "--python", sys.executable, WHEEL)
    assert "Paris" in run("hearth", "run", MODEL, QUESTION, "--temp", "0")


def test_the_archive_then_one_command(unpacked, run):
    assert "Paris" in run(unpacked / "bin/hearth", "run", MODEL, QUESTION, "--temp", "0")


def test_the_archive_on_glibc_2_28(unpacked, run, home):
    glibc = peers.CACHE / "glibc-2.28"
    system = next(glibc.glob("*/sysroot/lib64"))
    loader = [next(system.glob("ld-linux*")), "--inhibit-cache", "--library-path", f"{system}:{glibc}/lib"]
    assert "Paris" in run(*loader, unpacked / "bin/hearth", "run", peers.smollm2(), QUESTION, "--temp", "0")
    flags = [
        f"-I{unpacked}/include",
        f"-L{unpacked}/lib",
        f"-Wl,-rpath,{unpacked}/lib",
        "-lllama",
        "-o",
        home / "simple",
    ]
    compiler = ["env", f"HEARTH_SYSROOT={system.parent}", peers.ROOT / "src/abi/package/portable-cc"]
    peers.call(*compiler, peers.ROOT / "examples-c/simple.c", *flags)
    assert "Paris" in run(*loader, home / "simple", peers.smollm2(), QUESTION)
    # The loader refuses a library that needs a newer glibc.
    for library in unpacked.glob("lib/**/*.so"):
        assert str(system / "libc.so.6") in run(*loader, "--list", library)


@pytest.mark.parametrize(("release", "row"), [("0.3.38", "1.0"), ("0.3.35", "0.1.0")])
def test_one_line_swaps_llama_cpp_python(python, run, release, row, tmp_path):
    package = shutil.copytree(peers.python_binding(release) / "llama_cpp", tmp_path / "llama_cpp")
    (package / "lib").symlink_to(peers.upstream_bin() if row == "1.0" else releases.of(row).library.parent)
    # The binding's own dependencies are borrowed from the tests.
    paths = [str(tmp_path), *(path for path in sys.path if path.endswith("site-packages"))]
    script = f"""import sys; sys.path += {paths}
import hearth_llama; hearth_llama.swap()
import llama_cpp
print(llama_cpp.llama_print_system_info(), llama_cpp.Llama(sys.argv[1])("Monday, Tuesday,", temperature=0))
assert hearth_llama.swap()"""
    assert re.search("Hearth.*Wednesday", run(python, "-c", script, peers.smollm2()))


def test_exec_follows_the_wheels_stand_ins_for_links(python, run, home):
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    for stand_in in home.glob("venv/lib/**/hearth/*/libllama.so"):
        assert f"{stand_in}.0" in run(python.with_name("hearth"), "exec", "--", python, "-c", script, stand_in)


def test_swapping_too_late_is_reported(python, run):
    script = (
        "import hearth_llama, sys; sys.modules['llama_cpp'] = sys; sys.stderr = sys.stdout; print(hearth_llama.swap())"
    )
    assert re.search("has to come before.*False", run(python, "-c", script), re.DOTALL)


def test_the_readmes_way_to_an_endpoint(python, run, environment, home):
    hearth = python.with_name("hearth")
    run(hearth, "convert", MODEL, "--output", "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [hearth, "exec", "--", peers.b9222_bin() / "llama-server", "-m", "model.gguf", "--port", str(port)]
    body = json.dumps({"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}).encode()
    with (home / "log").open("w") as log, subprocess.Popen(command, env=environment, cwd=home, stderr=log) as server:
        try:
            for _ in range(600):
                try:
                    reply = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", body))
                    break
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.1)
            mapped = Path(f"/proc/{server.pid}/maps").read_text()
        finally:
            server.kill()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert {*re.findall(r"\S*/libllama\.so\S*", mapped)} == {*map(str, home.glob("venv/lib/**/b9222/libllama.so.0"))}
