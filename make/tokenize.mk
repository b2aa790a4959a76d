.PHONY: bench-tokenize

bench-tokenize: stage python-tools
	PYTHONPATH=tests/conformance:tests/tools $(PYTHON) tests/bench/tokenizing.py $(BENCH)
