.PHONY: gpu-bench gpu-bench-check

GPU_BENCH := target/gpu-bench/hearth-gpu-bench
GPU_BENCH_MAX_KIB := 65536

# A folder, and a tarball of it, that needs only a Linux machine with a card and its driver.
gpu-bench: stage
	rm -rf $(GPU_BENCH)
	install -d $(GPU_BENCH)
	install -s '$(STAGE)/bin/hearth' '$(STAGE)/lib/libllama.so.1' $(GPU_BENCH)
	install tests/bench/gpu/run.sh $(GPU_BENCH)
	$(CC) $(C_FLAGS) -I'$(STAGE)/include' tests/bench/gpu/timer.c -L'$(STAGE)/lib' -lllama -o $(GPU_BENCH)/timer
	test $$(du -sk $(GPU_BENCH) | cut -f1) -le $(GPU_BENCH_MAX_KIB)
	tar -czf $(GPU_BENCH).tar.gz -C $(dir $(GPU_BENCH)) $(notdir $(GPU_BENCH))

# Unpacks the tarball elsewhere and runs its small shape under the test driver. The hybrid run is the last, so the
# statistics are its own.
gpu-bench-check: gpu-bench test-driver
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	tar -xzf $(GPU_BENCH).tar.gz -C "$$folder"; \
	LD_LIBRARY_PATH='$(CURDIR)/target/test-driver' HEARTH_TEST_DRIVER_STATS="$$folder/stats.json" \
		"$$folder/$(notdir $(GPU_BENCH))/run.sh" --small --work "$$folder/work"; \
	grep -E '"launches": *[1-9]' "$$folder/stats.json"
