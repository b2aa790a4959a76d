.PHONY: bench-tokenize

bench-tokenize: stage-libs python-tools
	$(PYTHON) tests/bench/tokenizing.py
