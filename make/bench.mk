.PHONY: bench bench-docs

# Times us against upstream, in turns. BENCH picks cases and options: make bench BENCH='smollm2-* --rounds 3'
bench: stage python-tools
	set -f; PYTHONPATH=tests/conformance:tests/tools $(PYTHON) tests/bench/bench.py $(BENCH)

# Copies the last results into the manual.
bench-docs: python-tools
	$(PYTHON) tests/bench/report.py target/bench/results.json docs/performance.md
