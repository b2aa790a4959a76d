.PHONY: test lint python-tools

# Other topics add prerequisites for what the tests run.
test:
	$(CARGO) test --workspace --locked

python-tools: $(CACHE)/venv/requirements.txt

$(CACHE)/venv/requirements.txt: tests/requirements.txt
	test -x $(PYTHON) || python3 -m venv $(CACHE)/venv
	$(PYTHON) -m pip install --quiet -r $<
	cp $< $@

lint: python-tools
	$(CARGO) fmt --all --check
	rustfmt --edition 2024 --check tests/conformance/clients/*.rs
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	HEARTH_ADAPTER_FOR=0.9.0 $(CARGO) clippy --locked -p hearth-abi-adapter -- \
		--cfg thin --cfg four_load_modes --cfg new_sampler_arguments -D warnings
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy --strict --cache-dir '$(TARGET_DIR)/mypy' src/abi/package/hearth_llama
