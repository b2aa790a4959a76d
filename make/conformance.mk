.PHONY: upstream peers conformance conformance-quick

# Both versions of llama.cpp, which need nothing of ours.
upstream: python-tools
	cd tests/conformance && $(PYTHON) -c 'import peers; peers.upstream_bin(); peers.b9222_bin()'

# Installs upstream, b9222, Go, .NET and the test model into the cache. The tests also do, on demand.
peers: stage python-tools
	$(PYTHON) tests/conformance/peers.py

conformance: stage python-tools
	$(PYTHON) -m pytest tests/conformance $(PYTEST_FLAGS)

# Most cases use one core, so two files run at a time.
conformance-quick: stage python-tools
	$(PYTHON) -m pytest tests/conformance -m 'not slow' -n 2 --dist loadfile $(PYTEST_FLAGS)
