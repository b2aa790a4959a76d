# The CPU kernels' tests on instruction sets that this machine lacks, under emulation.
.PHONY: test-neon test-avx512

test-neon:
	tests/cross/neon.sh $(CARGO) $(CACHE)

test-avx512:
	tests/cross/avx512.sh $(CARGO) $(CACHE)
