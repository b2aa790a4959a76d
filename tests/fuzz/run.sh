#!/bin/sh
# Fuzzes each target under libFuzzer and AddressSanitizer. Usage: run.sh CARGO CACHE FOLDER SECONDS [TARGET...]
#
# The package that cargo-fuzz needs is written into FOLDER and not kept in the tree, because `cargo install --git`
# refuses a repository in which two packages have binaries.
set -eu
cargo=$1 cache=$2 folder=$3 seconds=$4
shift 4
here=$(cd "$(dirname "$0")" && pwd)
all=$(sed -n 's/.*Target { name: "\([a-z]*\)".*/\1/p' "$here/lib.rs")

PATH=$PATH:$cache/cargo-fuzz/bin
command -v cargo-fuzz >/dev/null || $cargo install --quiet --debug --locked --root "$cache/cargo-fuzz" cargo-fuzz

mkdir -p "$folder"
[ -f "$folder/Cargo.lock" ] || cp "$here/../../Cargo.lock" "$folder"
{
    cat <<END
[package]
name = "hearth-fuzz-targets"
edition = "2024"
metadata.cargo-fuzz = true

[workspace]

[dependencies]
hearth-fuzz = { path = "$here" }
libfuzzer-sys = "0.4"

[profile.release]
opt-level = 1
debug-assertions = true
overflow-checks = true

# The kernels wrap on purpose, and the network code never runs.
[profile.release.package]
hearth-cpu = { debug-assertions = false, overflow-checks = false }
ring.opt-level = 0
rustls.opt-level = 0
ureq.opt-level = 0
END
    for target in $all; do
        printf '\n[[bin]]\nname = "%s"\npath = "%s.rs"\n' "$target" "$target"
        [ -f "$folder/$target.rs" ] ||
            printf '#![no_main]\nlibfuzzer_sys::fuzz_target!(|input: &[u8]| { hearth_fuzz::run("%s", input); });\n' \
                "$target" >"$folder/$target.rs"
    done
} >"$folder/Cargo.toml"

# The sanitizer is an unstable option of the compiler. Saving a file waits for the disk, so scratch files go to RAM.
export RUSTC_BOOTSTRAP=1
[ ! -d /dev/shm ] || export TMPDIR=/dev/shm
for target in ${*:-$all}; do
    mkdir -p "$folder/corpus/$target"
    $cargo fuzz run --release --codegen-units 16 --fuzz-dir "$folder" "$target" \
        "$folder/corpus/$target" "$folder/../samples/seeds/$target" -- \
        -max_total_time="$seconds" -max_len=16384 -timeout=60 -print_final_stats=1
done
