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
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
