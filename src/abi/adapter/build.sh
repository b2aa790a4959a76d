#!/bin/sh
# Builds FOLDER/VERSION/, a thin library for each version between b9222 and 1.0.
# Usage: build.sh FOLDER CORE CC CARGO-RUSTC...
# CORE is the library for 1.0, whose suffix gives the system. CARGO-RUSTC is `cargo rustc` for the same target.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd) core=$2 cc=$3
shift 3
versions=$(${CARGO:-cargo} run --quiet --locked -p hearth-versions --example versions)

echo "$versions" | grep '^version' | sed '1d;$d' | while read -r _ name flags; do
    object=$folder/$name.o out=$folder/$name
    mkdir -p "$out"
    # Cargo does not notice that the object is gone.
    [ -f "$object" ] || touch src/abi/adapter/lib.rs
    HEARTH_ADAPTER_FOR=$name "$@" --quiet --locked --release -p hearth-abi-adapter -- \
        --cfg thin $flags -C panic=abort -C codegen-units=1 --emit "obj=$object"
    case $core in
    *.so)
        # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, which may hold upstream's libllama.so.1.
        $cc -shared -s -nostartfiles "$object" "$core" -o "$out/libllama.so.0" \
            -Wl,-soname,libllama.so.0,-Bsymbolic,-z,defs,--disable-new-dtags,-rpath,'$ORIGIN/../..'
        ;;
    *.dylib)
        $cc -dynamiclib "$object" -o "$out/libllama.0.dylib" \
            -Wl,-reexport_library,"$core",-install_name,@rpath/libllama.0.dylib,-rpath,@loader_path/../..
        ;;
    *.dll)
        # Windows does not look in a library's dependencies, so each of the core's functions is forwarded by name.
        "${cc%gcc}nm" --defined-only --extern-only --format=just-symbols "$object" | grep -E '^(llama_|_Z)' >"$out.own"
        "${cc%gcc}objdump" -p "$core" | sed -n 's/^\t\[ *[0-9]*\] \([a-z_][A-Za-z0-9_]*\)$/\1/p' >"$out.core"
        { echo EXPORTS; cat "$out.core"; } >"$out.core.def"
        "${cc%gcc}dlltool" --dllname hearth.dll --input-def "$out.core.def" --output-lib "$out.a"
        { echo EXPORTS; cat "$out.own"; grep -Fvxf "$out.own" "$out.core" | sed 's/.*/& = hearth.&/'; } >"$out.def"
        $cc -shared -s "$object" "$out.def" "$out.a" -o "$out/llama.dll"
        ;;
    esac
done
