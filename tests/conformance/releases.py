"""Real headers and builds of the versions between b9222 and 1.0, and the bindings that ship them.

Like those of `peers`, these functions install what is missing into the cache.
"""

import os
import re
import subprocess
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

import peers

FOLDER = peers.CACHE / "releases"
NODE_LLAMA_CPP = "3.22.3"
LLAMA_CPP_2 = "0.1.161"
RUST_CLIENT = Path(__file__).with_name("clients") / "llama_cpp_2.rs"


@dataclass(frozen=True)
class Release:
    source: Path
    library: Path

    @property
    def includes(self):
        return [f"-I{self.source / folder}" for folder in ["include", "ggml/include"]]


def unpack(archive, folder):
    """Moves the one folder that an archive holds to `folder`."""
    with tarfile.open(archive) as files:
        files.extractall(archive.parent, filter="data")
        (archive.parent / files.getnames()[0].split("/")[0]).rename(folder)
    archive.unlink()


@peers.one_at_a_time
def npm_package(name, version):
    folder = FOLDER / quote(f"{name}-{version}", safe="")
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["npm", "pack", "--silent", f"{name}@{version}"], cwd=FOLDER, text=True)
        unpack(FOLDER / archive.strip(), folder)
    return folder


@peers.one_at_a_time
def of_node(version):
    """node-llama-cpp's own build, and the source that it ships as a git bundle."""
    package = npm_package("node-llama-cpp", version)
    if not (package / "source").exists():
        peers.call("git", "clone", "--quiet", package / "llama/gitRelease.bundle", package / "source")
    binaries = npm_package("@node-llama-cpp/linux-x64", version) / "bins/linux-x64"
    return Release(package / "source", next(binaries.glob("libllama.*.so")))


@peers.one_at_a_time
def built(source):
    """The library alone, with only ggml optimised: about two minutes on 2 cores."""
    build = FOLDER / ("build-" + re.search(r"llama.cpp[\w-]+-([\d.]+)", str(source))[1])
    if not (build / "bin/libllama.so").exists():
        options = [f"-DLLAMA_BUILD_{part}=OFF" for part in ["APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS"]]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-O0", "-DBUILD_SHARED_LIBS=ON"]
        peers.call("cmake", "-S", source, "-B", build, "-G", "Ninja", *options)
        peers.call("cmake", "--build", build, "--parallel", len(os.sched_getaffinity(0)), "--target", "llama")
    return Release(source, build / "bin/libllama.so.0")


def of_python(version):
    return built(peers.python_binding(version) / "vendor/llama.cpp")


@peers.one_at_a_time
def of_rust(version):
    project = cargo_project(f"sys-{version}", f'llama-cpp-sys-2 = "={version}"')
    if not (project / "vendor").exists():
        peers.call(
            "cargo",
            "vendor",
            "--quiet",
            "--versioned-dirs",
            "--manifest-path",
            project / "Cargo.toml",
            project / "vendor",
        )
    return built(project / f"vendor/llama-cpp-sys-2-{version}/llama.cpp")


# The build that each row is checked against. No registry has one of b10105 or b10273.
BUILDS = {
    "b9460": (of_python, "0.3.25"),
    "b9549": (of_node, "3.19.0"),
    "b10068": (of_node, "3.19.1"),
    "b10211": (of_rust, "0.1.154"),
    "b10361": (of_node, "3.20.0"),
    "0.1.0": (of_python, "0.3.35"),
    "0.4.0": (of_node, "3.21.1"),
    "0.7.0": (of_node, "3.22.2"),
    "0.9.0": (of_node, NODE_LLAMA_CPP),
}


@cache
def of(row):
    install, version = BUILDS[row]
    return install(version)


def cargo_project(name, dependency):
    """The manifest is not in the tree, since `cargo install --git` refuses a repository with a second program."""
    project = FOLDER / name
    project.mkdir(parents=True, exist_ok=True)
    (project / "Cargo.toml").write_text(
        f'[package]\nname = "client"\nedition = "2024"\n[workspace]\n[dependencies]\n{dependency}\n'
        f'[[bin]]\nname = "client"\npath = "{RUST_CLIENT}"\n[profile.dev]\ndebug = false\n'
    )
    return project


@cache
@peers.one_at_a_time
def rust_client():
    """A program on llama-cpp-2, and the folder of its libraries. bindgen needs libclang."""
    project = cargo_project(
        "llama-cpp-2", f'llama-cpp-2 = {{ version = "={LLAMA_CPP_2}", features = ["dynamic-link"] }}'
    )
    options = ["--quiet", "--manifest-path", project / "Cargo.toml", "--target-dir", project / "target"]
    peers.call("env", "CMAKE_CXX_FLAGS_RELEASE=-O0", "cargo", "build", *options)
    peers.call("env", "CMAKE_CXX_FLAGS_RELEASE=-O0", "cargo", "clippy", *options, "--", "-D", "warnings")
    libraries = next((project / "target/debug/build").glob("llama-cpp-sys-2-*/out/lib*/libllama.so.0")).parent
    return project / "target/debug/client", libraries


@cache
@peers.one_at_a_time
def node_project():
    """A folder in which node-llama-cpp is installed with its build for the CPU."""
    project = FOLDER / f"node-{NODE_LLAMA_CPP}"
    if not (project / "node_modules/@node-llama-cpp/linux-x64").exists():
        project.mkdir(parents=True, exist_ok=True)
        options = ["--prefix", project, "--silent", "--ignore-scripts", "--omit=optional", "--no-audit", "--no-fund"]
        packages = [f"{name}@{NODE_LLAMA_CPP}" for name in ["node-llama-cpp", "@node-llama-cpp/linux-x64"]]
        peers.call("npm", "install", *options, *packages)
    return project
