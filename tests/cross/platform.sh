#!/bin/sh
# Runs the tests and a C example for another platform, under emulation. Usage: platform.sh CARGO CACHE PLATFORM
set -eu
cargo=$1 cache=$2 platform=$3
targets=${CARGO_TARGET_DIR:-target}
model=tests/fixtures/llama.powerinfer.gguf
work=$targets/cross/$platform
mkdir -p "$work"

# The tests' models are tiny, so most dependencies are not optimised. The regex crates are, as in every other build:
# otherwise their frames are too large for the tests on small stacks.
cross() {
    command=$1
    shift
    CARGO_INCREMENTAL=0 tests/cross/cargo.sh "$cargo" "$cache" "$target" "$command" --locked \
        --config 'profile.dev.package."*".opt-level=0' --config profile.dev.package.hearth-base.opt-level=1 \
        --config profile.dev.package.hearth-cpu.opt-level=1 \
        --config profile.dev.package.regex-automata.opt-level=1 \
        --config profile.dev.package.fancy-regex.opt-level=1 "$@"
}

# Compiles and runs the C tests and an example, with `$cc`, `$link` and `$run`. The argument is the kernels to expect.
c_programs() {
    $cc -std=c11 -Wall -Wextra -Werror -Iinclude tests/c/*.c $link -lm -pthread -o "$work/smoke.exe"
    $cc -std=c11 -Wall -Wextra -Werror -Iinclude examples-c/simple.c $link -o "$work/simple.exe"
    $run "$work/smoke.exe" tests/fixtures "$work"
    $run "$work/simple.exe" $model Hello 8 >"$work/simple.log" 2>&1 || { cat "$work/simple.log"; exit 1; }
    grep -ai "Hearth.*$1" "$work/simple.log"
    grep -a '^8 tokens' "$work/simple.log"
}

link="-L$work -Wl,-rpath,$work -lllama"
case $platform in
no-avx)
    $cargo build --workspace --all-targets --locked
    cp "$targets/debug/libllama.so" "$work/libllama.so.1" && ln -sf libllama.so.1 "$work/libllama.so"
    cc=cc run="timeout 900 prlimit --as=2147483648 qemu-x86_64 -cpu qemu64"
    c_programs scalar
    ;;
aarch64)
    target=aarch64-unknown-linux-gnu
    # The GPU's tests and the command's start programs of their own, which the emulator cannot follow.
    packages="--workspace --exclude hearth-abi-generate --exclude hearth-cli"
    cross build $packages --lib --tests
    cp "$targets/$target/debug/libllama.so" "$work/libllama.so.1" && ln -sf libllama.so.1 "$work/libllama.so"
    cc=aarch64-linux-gnu-gcc run="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
    c_programs i8mm
    # QEMU itself aborts when the child of a fork starts a thread.
    cross test $packages --no-fail-fast --tests -- --skip gpu:: --skip the_child_decodes
    ;;
windows)
    target=x86_64-pc-windows-gnu
    cc=x86_64-w64-mingw32-gcc run=wine link="-static $work/llama.dll"
    . tests/cross/wine.sh

    packages="--workspace --exclude hearth-abi-generate"
    cross build $packages --lib --tests
    cp "$targets/$target/debug/llama.dll" "$work"
    rm -f "$work/nvcuda.dll" "$work/amdhip64.dll"
    c_programs CPU
    # Empty libraries under the drivers' names: the library must find each, say what it lacks, and use the CPU.
    for driver in nvcuda amdhip64; do $cc -shared -x c /dev/null -o "$work/$driver.dll"; done
    $cc -Wall -Wextra -Werror -Iinclude tests/cross/drivers.c $link -o "$work/drivers.exe"
    wine "$work/drivers.exe" $model >"$work/drivers.log" 2>&1
    for line in 'lacks cuInit' 'lacks hipInit'; do grep -a "$line" "$work/drivers.log"; done
    cross test $packages --no-fail-fast --tests
    ;;
type-check)
    # The command's TLS has C in it, which needs a compiler for the target.
    for target in aarch64-apple-darwin x86_64-pc-windows-msvc; do cross check -p hearth-abi-v1 -p hearth-abi-b9222; done
    ;;
*)
    echo "unknown platform $platform" >&2
    exit 2
    ;;
esac
