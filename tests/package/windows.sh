#!/bin/sh
# Builds and runs a C example from the Windows archive alone, under Wine. Usage: windows.sh ARCHIVE CACHE
set -eu
cache=$2 root=$PWD
. tests/cross/wine.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m zipfile -e "$1" "$work"
cd "$work"/hearth-*
cp "$root/tests/fixtures/llama.powerinfer.gguf" model.gguf
cc="x86_64-w64-mingw32-gcc -Wall -Wextra -Werror -static"

$cc -Iinclude "$root/examples-c/simple.c" lib/libllama.dll.a -o bin/simple.exe
wine bin/simple.exe model.gguf Hello 8 >log 2>&1 && grep -a Hearth log && grep -a '^8 tokens' log || { cat log; exit 1; }
wine bin/hearth.exe inspect model.gguf | grep -a -m1 llama

# Each 0.x library, put beside a program as the manual says.
$cc "$root/tests/package/opaque.c" lib/libllama.dll.a -o opaque.exe
cp lib/hearth/hearth.dll .
for library in lib/hearth/*/llama.dll; do
    cp "$library" .
    wine opaque.exe model.gguf >log 2>&1 || { echo "$library:"; cat log; exit 1; }
done
echo "the archive works"
