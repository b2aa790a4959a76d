#!/bin/sh
# Prints the licence of every crate that is linked into some packages. Usage: licences.sh CARGO -p PACKAGE...
set -eu
cargo=$1
shift
crates=$($cargo tree --locked --edges normal,no-proc-macro --prefix none --format '{p} {l}' "$@")

echo "Hearth's binaries contain Rust's standard library (MIT OR Apache-2.0) and the crates below."
echo "$crates" | sed 's/ (\*)$//' | grep -v -e '^hearth' -e '^$' | sort -u | while read -r name version licence; do
    printf '\n======== %s %s: %s\n' "$name" "$version" "$licence"
    set -- "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"
    [ -d "$1" ] || { echo "the source of $name is not in Cargo's cache" >&2; exit 1; }
    find "$1" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
done
