.PHONY: bench-tokenize

bench-tokenize: stage python-tools
	$(PYTHON) tests/bench/tokenizing.py
