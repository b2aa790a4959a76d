#!/bin/sh
# Runs the tests of hearth-cpu for AArch64 under QEMU. Usage: neon.sh CARGO CACHE
# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -eu
cargo=$1
sources=$2/rust-src
target=aarch64-unknown-linux-gnu

for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    command -v $tool >/dev/null || { echo "$tool is missing: see docs/kernels.md" >&2; exit 1; }
done

# Without a prebuilt standard library for the target, build one from the sources of this very compiler.
build_std=
if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    [ -d "$sources" ] ||
        micromamba create -qy -p "$sources" -c conda-forge --no-deps "rust-src=$(rustc -V | cut -d' ' -f2)" ||
        { echo "run: rustup target add $target" >&2; exit 1; }
    export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT="$sources/lib/rustlib/src/rust/library"
    build_std=-Zbuild-std
fi

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
HEARTH_TEST_ISA=neon $cargo test $build_std --target $target -p hearth-cpu --lib
