#!/bin/sh
# Runs a Cargo command for another target, with its linker and emulator. Usage: cargo.sh CARGO CACHE TARGET COMMAND [ARGS]
set -eu
cargo=$1 sources=$2/rust-src target=$3 command=$4
shift 4

need() {
    for tool; do
        command -v "$tool" >/dev/null || { echo "$tool is missing: see docs/install.md" >&2; exit 1; }
    done
}

# Without a prebuilt standard library for the target, build one from the sources of this very compiler.
build_std=
if [ ! -d "$(rustc --print target-libdir --target "$target")" ]; then
    [ -d "$sources" ] ||
        micromamba create -qy -p "$sources" -c conda-forge --no-deps "rust-src=$(rustc -V | cut -d' ' -f2)" ||
        { echo "run: rustup target add $target" >&2; exit 1; }
    export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT="$sources/lib/rustlib/src/rust/library"
    build_std=-Zbuild-std
fi

case $target in
aarch64-unknown-linux-gnu)
    need aarch64-linux-gnu-gcc qemu-aarch64
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
    ;;
x86_64-pc-windows-gnu)
    need x86_64-w64-mingw32-gcc
    [ "$command" != test ] || need wine
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
    ;;
esac
exec $cargo "$command" $build_std --target "$target" "$@"
