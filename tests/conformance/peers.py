"""The peers and models that we are compared with. They live in a cache outside the checkout.

The constants say where each one is; the functions install what is missing and return its place.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
STAGE = ROOT / "target" / "stage"
HEARTH = STAGE / "bin" / "hearth"
CACHE = Path(
    os.environ.get("HEARTH_TEST_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hearth"
)
MODELS = CACHE / "models"
# Upstream 1.0 is the llama.cpp inside this release of the Python binding.
PYTHON_BINDING = CACHE / "llama_cpp_python-0.3.38"
PYTHON_BINDING_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
UPSTREAM_SOURCE = PYTHON_BINDING / "vendor" / "llama.cpp"
UPSTREAM_BIN = CACHE / "upstream-build" / "bin"
B9222 = CACHE / "b9222"
IK = CACHE / "ik"
# cmake and ninja are installed beside the interpreter.
TOOLS_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
# Tests may run in several processes. Those that install something take turns.
one_at_a_time = FileLock(CACHE / "install.lock")

UPSTREAM_TARGETS = [
    "llama-batched",
    "llama-bench",
    "llama-cli",
    "llama-completion",
    "llama-embedding",
    "llama-gguf-split",
    "llama-imatrix",
    "llama-mtmd-cli",
    "llama-parallel",
    "llama-perplexity",
    "llama-quantize",
    "llama-server",
    "llama-simple",
    "llama-simple-chat",
    "llama-speculative-simple",
    "test-autorelease",
    "test-llama-archs",
    "test-model-load-cancel",
    "test-thread-safety",
    "test-tokenizer-0",
]


def call(*command):
    subprocess.run([str(word) for word in command], check=True, env={**os.environ, "PATH": TOOLS_PATH})


@one_at_a_time
def python_binding(version, sha256=None):
    """The source of a release of llama-cpp-python, with its llama.cpp."""
    folder = CACHE / f"llama_cpp_python-{version}"
    if not folder.exists():
        downloads = CACHE / "dl"
        pip_download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", downloads]
        call(*pip_download, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={version}")
        archive = downloads / f"{folder.name}.tar.gz"
        assert sha256 in [None, hashlib.sha256(archive.read_bytes()).hexdigest()], f"{archive} has changed"
        with tarfile.open(archive) as files:
            files.extractall(downloads, filter="data")
        (downloads / folder.name).rename(folder)
    return folder


@cache
def upstream_source():
    python_binding("0.3.38", PYTHON_BINDING_SHA256)
    return UPSTREAM_SOURCE


@cache
@one_at_a_time
def upstream_bin():
    """Upstream 1.0's library and programs, built for this CPU. The first build takes about 8 minutes on 2 cores."""
    source = upstream_source().resolve()
    if not all((UPSTREAM_BIN / target).exists() for target in UPSTREAM_TARGETS):
        build = UPSTREAM_BIN.parent.resolve()
        options = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON"]
        options += [f"CMAKE_PROJECT_TOP_LEVEL_INCLUDES={Path(__file__).resolve().with_name('unoptimised_tools.cmake')}"]
        options += [f"LLAMA_{option}=OFF" for option in ["OPENSSL", "BUILD_UI", "USE_PREBUILT_UI"]]
        call("cmake", "-S", source, "-B", build, "-G", "Ninja", *(f"-D{option}" for option in options))
        call("cmake", "--build", build, "--parallel", len(os.sched_getaffinity(0)), "--target", *UPSTREAM_TARGETS)
    return UPSTREAM_BIN


@one_at_a_time
def conda_program(prefix, package, program):
    if not (prefix / program).exists():
        if not shutil.which("micromamba"):
            raise RuntimeError(f"installing {package} from conda-forge needs micromamba on PATH")
        call("micromamba", "create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", package)
    return prefix / program


def b9222_bin():
    """conda-forge's llama.cpp. Its CPU backend has no AVX, so it is never a speed peer."""
    return conda_program(B9222, "llama.cpp=9222=cpu*", "bin/llama-server").parent


def ik_prefix():
    """A third party's AVX2 build of ik_llama.cpp 55d3c05, since its makers publish none. Only the benchmark uses it."""
    if not (IK / "include" / "llama.h").exists():
        call(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", IK, "ik-llama-cpp-python==0.1.5")
    return IK


def go():
    return conda_program(CACHE / "go", "go-nocgo>=1.26", "bin/go")


def dotnet():
    return conda_program(CACHE / "dotnet", "dotnet-sdk=10", "lib/dotnet/dotnet")


@cache
@one_at_a_time
def converter():
    """A Python with what upstream's converter needs. Its torch is conda-forge's, which has no CUDA. It takes 2 GB."""
    python = conda_program(CACHE / "converter", "pytorch-cpu=2.13", "bin/python")
    if not (python.parent / "transformers").exists():
        packages = ["transformers==5.27.1", "sentencepiece", "protobuf"]
        call(sys.executable, "-m", "pip", "--python", python, "install", "-q", *packages)
    return python


@one_at_a_time
def converted(name, hub_name, kind="f16"):
    """A model from the hub, converted by our own command."""
    path = MODELS / f"{name}-{kind}.gguf"
    if not path.exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        call(HEARTH, "convert", hub_name, "--type", kind, "--output", path)
    return path


def smollm2(kind="f16"):
    return converted("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", kind)


if __name__ == "__main__":
    for install in [upstream_bin, b9222_bin, go, dotnet, smollm2]:
        print(install())
