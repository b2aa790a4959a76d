.PHONY: headers check-headers

# Regenerates include/{llama,hearth,ggml-types}.h and docs/compatibility.md from the C layer.
headers:
	$(CARGO) run --quiet -p hearth-abi-generate --example generate

check-headers:
	$(CARGO) run --quiet --locked -p hearth-abi-generate --example generate -- --check
