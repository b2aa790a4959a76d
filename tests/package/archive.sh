#!/bin/sh
# Builds and runs a C program from the archive alone, through pkg-config and through CMake. Usage: archive.sh ARCHIVE
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp examples-c/simple.c "$work"
cp tests/fixtures/llama.powerinfer.gguf "$work/model.gguf"
mkdir "$work/moved"
tar -xzf "$1" -C "$work/moved" --strip-components 1
cd "$work"
prefix=$work/moved

generates() {
    "$1" model.gguf Hello 8 >log 2>&1 && grep -a Hearth log && grep -a '^8 tokens' log || { cat log; exit 1; }
}

${CC:-cc} simple.c $(PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig pkg-config --cflags --libs llama) \
    -Wl,-rpath,"$prefix/lib" -o simple
generates ./simple

cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.14)
project(simple C)
find_package(Llama 1.0 REQUIRED)
add_executable(simple simple.c)
target_link_libraries(simple PRIVATE llama)
END
cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix" >log
cmake --build build >log
generates build/simple

"$prefix/bin/hearth" --version
for file in bash-completion/completions/hearth zsh/site-functions/_hearth fish/vendor_completions.d/hearth.fish; do
    grep -q quantize "$prefix/share/$file"
done
grep -q 'Permission is hereby granted' "$prefix/share/doc/hearth/LICENSE"
grep -q '^======== rayon ' "$prefix/share/doc/hearth/THIRD-PARTY-LICENCES"
if [ "$(uname -s)" = Linux ]; then
    "$prefix/bin/hearth" exec -- ./simple model.gguf Hello 1 >log 2>&1
    # Only the C runtime.
    if ldd "$prefix/lib/libllama.so" "$prefix/lib/hearth/b9222/libllama.so" |
        grep '=>' | grep -Ev 'lib(c|m|dl|pthread|rt|gcc_s)\.so'; then exit 1; fi
fi
echo "the archive works"
