name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  unix:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: make test
      - run: make test-dist GLIBC=
      - uses: actions/upload-artifact@v4
        with:
          name: hearth-${{ matrix.os }}
          path: target/dist/*.tar.gz

  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: sudo apt-get update && sudo apt-get install -y qemu-user valgrind
      - run: make lint check-headers
      - run: make test-no-avx valgrind test-cargo-install

  windows:
    runs-on: windows-2025
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo build --workspace --locked
      - run: cargo test --workspace --locked
      - name: Run a C example on llama.dll
        run: |
          clang -Iinclude examples-c/simple.c -Xlinker target/debug/llama.dll.lib -o target/debug/simple.exe
          target/debug/simple.exe tests/fixtures/llama.powerinfer.gguf Hello 8
