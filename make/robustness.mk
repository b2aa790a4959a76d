# The evidence of docs/robustness.md.
.PHONY: samples test-hosts fuzz valgrind growth soak

SAMPLES = $(abspath $(TARGET_DIR))/samples
HOSTS_ENV = HEARTH_TEST_BUILT='$(abspath $(BUILT))' HEARTH_TEST_SAMPLES='$(SAMPLES)'
FUZZ_SECONDS ?= 600
SOAK_SECONDS ?= 600

# Tiny models and the fuzzers' seeds, from the build that `cargo test` makes.
samples:
	$(CARGO) build --workspace --all-targets --locked
	'$(TARGET_DIR)/debug/examples/samples' '$(SAMPLES)'

test-hosts: override PROFILE = dev
test-hosts: samples python-tools
	$(HOSTS_ENV) $(PYTHON) -m pytest --quiet tests/hosts $(PYTEST_FLAGS)

# FUZZ picks targets: make fuzz FUZZ='grammar state' FUZZ_SECONDS=60
fuzz: samples
	tests/fuzz/run.sh $(CARGO) '$(CACHE)' '$(abspath $(TARGET_DIR))/fuzz' $(FUZZ_SECONDS) $(FUZZ)

valgrind: stage
	tests/c/valgrind.sh '$(STAGE)'

growth: samples build python-tools
	$(HOSTS_ENV) $(PYTHON) tests/hosts/growth.py

soak: stage python-tools
	$(PYTHON) tests/conformance/soak.py $(SOAK_SECONDS)
