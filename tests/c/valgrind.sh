#!/bin/sh
# Runs the C examples and the C tests under Valgrind, on a tiny model. Usage: valgrind.sh INSTALLATION
set -eu
lib=$1/lib
model=tests/fixtures/llama.powerinfer.gguf
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

build() {
    name=$1
    shift
    ${CC:-cc} -std=c11 -g -O1 -Iinclude "$@" -L"$lib" -Wl,-rpath,"$lib" -lllama -lm -pthread -o "$work/$name"
}

check() {
    name=$1
    shift
    valgrind --quiet --fair-sched=yes --error-exitcode=99 --leak-check=full --suppressions=tests/c/valgrind.supp \
        "$work/$name" "$@" >/dev/null
    echo "$name is clean"
}

for example in simple chat parallel embeddings; do build $example examples-c/$example.c; done
build smoke tests/c/*.c
check simple $model "Hello" 8
printf 'Hello\nAgain\n' | check chat $model 4
check parallel $model 4 "One" "Two more"
check embeddings $model "One" "Two more"
check smoke tests/fixtures "$work"
