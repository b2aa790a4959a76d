.PHONY: peers conformance conformance-quick

# Installs upstream, b9222, Go, .NET and the test model into the cache. The tests also do, on demand.
peers: stage python-tools
	$(PYTHON) tests/conformance/peers.py

conformance: stage python-tools
	$(PYTHON) -m pytest tests/conformance $(PYTEST_FLAGS)

conformance-quick: stage python-tools
	$(PYTHON) -m pytest tests/conformance -m 'not slow' $(PYTEST_FLAGS)
