#!/bin/sh
# Runs the tests of hearth-cpu on an emulated Tiger Lake. Usage: avx512.sh CARGO CACHE
# QEMU has no AVX-512, so Bochs boots Linux with the statically linked tests as its first process.
# Needs Debian's bochs, bochsbios, bochs-term, vgabios, isolinux, syslinux-common, xorriso and cpio.
set -eu
cargo=$1
kernel=$2/bochs/vmlinuz
target=x86_64-unknown-linux-gnu

for tool in bochs xorriso cpio script; do
    command -v $tool >/dev/null || { echo "$tool is missing: see docs/kernels.md" >&2; exit 1; }
done

work=$(mktemp -d)
emulator=
trap '[ -z "$emulator" ] || kill -9 "$emulator" 2>/dev/null || :; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

if [ ! -f "$kernel" ]; then
    (cd "$work" && apt-get -qq download "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: //p')")
    mkdir -p "$(dirname "$kernel")"
    dpkg-deb --fsys-tarfile "$work"/*.deb | tar -xO --wildcards './boot/vmlinuz-*' >"$kernel.part"
    mv "$kernel.part" "$kernel"
fi

CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-C target-feature=+crt-static" \
    $cargo test --target $target -p hearth-cpu --lib --no-run --message-format json-render-diagnostics >"$work/build"
mkdir "$work/root" "$work/disc"
cp "$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' "$work/build")" "$work/root/init"

cd "$work"
(cd root && echo init | cpio --quiet -o -H newc >../disc/initrd)
cp "$kernel" /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# The switches turn off what Bochs emulates wrongly or slowly.
cat >disc/isolinux.cfg <<END
default tests
label tests
kernel vmlinuz
append initrd=initrd console=ttyS0 quiet mitigations=off nokaslr cryptomgr.notests noxsaves \
clearcpuid=xsaves,xsavec,pku,fsrm HEARTH_TEST_ISA=avx512 -- --color never
END
xorriso -as mkisofs -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc 2>/dev/null
cat >bochsrc <<END
cpu: model=tigerlake, ips=200000000
megs: 512
display_library: term
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
sound: driver=dummy
speaker: enabled=0
log: bochs.log
END
echo c >commands
: >console

# Bochs wants a terminal, and never exits by itself.
TERM=xterm script -qc 'echo $$ >pid; exec bochs -q -f bochsrc -rc commands' screen </dev/null >/dev/null &
for _ in $(seq 1800); do
    sleep 1
    emulator=$(cat pid)
    if grep -q 'finished in .*s\|Kernel panic' console || ! kill -0 "$emulator" 2>/dev/null; then break; fi
done
[ -s console ] || tail bochs.log >&2
sed '/Kernel panic/,$d' console
grep -q '^test result: ok' console
