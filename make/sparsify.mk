.PHONY: bench-sparsify

# Prints the table in docs/sparsify.md, and draws its chart as target/bench/sparsity.svg. The sparsified models are
# kept in target/bench.
bench-sparsify: stage python-tools
	PYTHONPATH=tests/conformance:tests/tools $(PYTHON) tests/bench/sparsity.py $(BENCH)
