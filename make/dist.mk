.PHONY: dist test-dist test-cargo-install

VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST_NAME = hearth-$(VERSION)-$(shell rustc --print host-tuple)
DIST = $(abspath $(TARGET_DIR))/dist/$(DIST_NAME)

# $(call completion,SHELL,PLACE UNDER share)
define completion
install -d '$(dir $(DIST)/share/$(2))'
'$(DIST)/bin/hearth' completions $(1) >'$(DIST)/share/$(2)'
endef

# An archive that works wherever it is unpacked.
dist: build
	rm -rf '$(DIST)'
	@$(call install-all,$(DIST))
	@$(call completion,bash,bash-completion/completions/hearth)
	@$(call completion,zsh,zsh/site-functions/_hearth)
	@$(call completion,fish,fish/vendor_completions.d/hearth.fish)
	install -d '$(DIST)/share/doc/hearth'
	install -m 644 LICENSE docs/*.md '$(DIST)/share/doc/hearth'
	src/abi/package/licences.sh $(CARGO) $(ABI_CRATES) -p hearth-cli >'$(DIST)/share/doc/hearth/THIRD-PARTY-LICENCES'
	tar -C '$(dir $(DIST))' -czf '$(DIST).tar.gz' $(DIST_NAME)

test-dist: dist python-tools
	PATH="$(CACHE)/venv/bin:$$PATH" tests/package/archive.sh '$(DIST).tar.gz'

# Builds the last commit from nothing: in a target folder that it has used before, Cargo would install old binaries.
test-cargo-install:
	tests/package/cargo_install.sh $(CARGO) --locked --profile $(PROFILE)
