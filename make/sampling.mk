.PHONY: bench-sampling

# Times samplers and a JSON grammar against upstream, in turns.
bench-sampling: stage python-tools
	PYTHONPATH=tests/conformance:tests/conformance/clients $(PYTHON) tests/bench/sampling_speed.py
