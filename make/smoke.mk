.PHONY: smoke

# A C program on the library itself. It leaves the stage alone, and selects the profile and packages that `cargo test`
# does, so that no dependency is compiled twice.
SMOKE = $(abspath $(TARGET_DIR))/smoke

test: smoke

smoke: override PROFILE = dev
smoke:
	$(CARGO) build --workspace --all-targets --locked
	@$(call install-library,llama,$(SMOKE),1)
	$(CC) $(C_FLAGS) -Iinclude tests/c/*.c -L'$(SMOKE)' -Wl,-rpath,'$(SMOKE)' -lllama -lm -pthread -o '$(SMOKE)/smoke'
	'$(SMOKE)/smoke' tests/fixtures '$(SMOKE)'
