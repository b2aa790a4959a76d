# Instruction sets and systems that this machine lacks, under emulation. docs/install.md lists the tools.
.PHONY: test-neon test-avx512 test-no-avx test-aarch64 test-windows type-check

# The CPU kernels alone.
test-neon:
	HEARTH_TEST_ISA=neon tests/cross/cargo.sh $(CARGO) $(CACHE) aarch64-unknown-linux-gnu test -p hearth-cpu --lib

# QEMU has no AVX-512, so this needs a CPU that has it, and fails on any other.
test-avx512:
	HEARTH_TEST_ISA=avx512 $(CARGO) test -p hearth-cpu --lib

# The whole library.
test-no-avx test-aarch64 test-windows:
	tests/cross/platform.sh $(CARGO) $(CACHE) $(@:test-%=%)

# macOS and MSVC.
type-check:
	tests/cross/platform.sh $(CARGO) $(CACHE) $@
