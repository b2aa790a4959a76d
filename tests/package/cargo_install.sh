#!/bin/sh
# Installs the command from this repository's last commit, as a user would. Usage: cargo_install.sh CARGO [OPTIONS]
set -eu
cargo=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet --depth 1 "file://$PWD" "$work/hearth"
cp tests/fixtures/llama.powerinfer.gguf "$work/model.gguf"
cd "$work"

$cargo install --quiet --git "file://$work/hearth" --root "$work/installed" "$@"
installed/bin/hearth run model.gguf Hello --raw --temperature 0 --max-tokens 8 >text
[ "$(wc -c <text)" -ge 8 ]
if [ "$(uname -s)" = Linux ]; then
    if installed/bin/hearth exec --abi 1.0 -- true 2>log; then exit 1; fi
    grep 'make install' log
fi
echo "the installed command works"
