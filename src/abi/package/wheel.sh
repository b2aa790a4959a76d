#!/bin/sh
# Makes a wheel of an unpacked archive, beside it. Usage: wheel.sh PYTHON TREE VERSION
set -eu
python=$1 tree=$2 version=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
package=$work/hearth_llama about=$work/hearth_llama-$version.dist-info
mkdir -p "$package" "$about/licenses"

# Inside the package, the libraries cannot collide with a llama.cpp in the same environment.
cp -R src/abi/package/hearth_llama/*.py "$tree/bin" "$tree/lib" "$package"
touch "$package/py.typed"
rm -r "$package/lib/cmake" "$package/lib/pkgconfig" "$package/lib/hearth/ggml"
cp "$tree/share/doc/hearth/LICENSE" "$tree/share/doc/hearth/THIRD-PARTY-LICENCES" "$about/licenses"

# A wheel cannot hold a link. An empty library that depends on the link's target serves as well.
find "$package" -type l | while read -r link; do
    target=$(readlink -f "$link")
    rm "$link"
    ${CC:-cc} -shared -s -nostdlib -Wl,--no-as-needed,--disable-new-dtags,-rpath,'$ORIGIN' "$target" -o "$link"
done

cat - README.md >"$about/METADATA" <<END
Metadata-Version: 2.4
Name: hearth-llama
Version: $version
Summary: A faster libllama, and the command that runs llama.cpp's programs on it
License-Expression: MIT
License-File: LICENSE
License-File: THIRD-PARTY-LICENCES
Requires-Python: >=3.9
Description-Content-Type: text/markdown

END
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-manylinux_2_28_%s\n' "$(uname -m)" >"$about/WHEEL"
printf '[console_scripts]\nhearth = hearth_llama:main\n' >"$about/entry_points.txt"
"$python" -m wheel pack --dest-dir "$(dirname "$tree")" "$work"
