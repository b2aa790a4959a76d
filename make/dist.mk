.PHONY: dist wheel dist-windows test-dist test-wheel test-dist-windows test-cargo-install

VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST_FOLDER = $(abspath $(TARGET_DIR))/dist
DIST = $(DIST_FOLDER)/hearth-$(VERSION)-$(shell rustc --print host-tuple)
WHEEL = $(DIST_FOLDER)/hearth_llama-$(VERSION)-py3-none-manylinux_2_28_$(shell uname -m).whl

# On Linux the archive is built against glibc 2.28. `make dist GLIBC=` takes this machine's instead.
GLIBC := $(if $(filter Linux,$(shell uname -s)),$(CACHE)/glibc-2.28)
PORTABLE_CC := $(CURDIR)/src/abi/package/portable-cc
PORTABLE = $(if $(GLIBC),HEARTH_SYSROOT='$(GLIBC)/$(shell uname -m)-conda-linux-gnu/sysroot' CC='$(PORTABLE_CC)' \
	RUSTFLAGS='-Clinker=$(PORTABLE_CC)' CARGO_TARGET_DIR='$(TARGET_DIR)/portable')

$(CACHE)/glibc-2.28:
	micromamba create -qy -p '$@' --override-channels -c conda-forge sysroot_linux-$(subst x86_,,$(shell uname -m))=2.28 libgcc

# $(call completion,SHELL,PLACE UNDER share)
define completion
install -d '$(dir $(DIST)/share/$(2))'
'$(DIST)/bin/hearth' completions $(1) >'$(DIST)/share/$(2)'
endef

# $(call install-docs,TREE,CARGO FLAGS)
define install-docs
install -d '$(1)/share/doc/hearth'
install -m 644 LICENSE docs/*.md '$(1)/share/doc/hearth'
src/abi/package/licences.sh $(CARGO) $(ABI_CRATES) -p hearth-cli $(2) >'$(1)/share/doc/hearth/THIRD-PARTY-LICENCES'
endef

# An archive that works wherever it is unpacked.
dist: | $(GLIBC)
	rm -rf '$(DIST)'
	@$(PORTABLE) $(MAKE) --no-print-directory install PREFIX='$(DIST)' DESTDIR=
	@$(call completion,bash,bash-completion/completions/hearth)
	@$(call completion,zsh,zsh/site-functions/_hearth)
	@$(call completion,fish,fish/vendor_completions.d/hearth.fish)
	@$(call install-docs,$(DIST))
	tar -C '$(DIST_FOLDER)' -czf '$(DIST).tar.gz' $(notdir $(DIST))

wheel: dist python-tools
	$(if $(GLIBC),,$(error a wheel has to be built on Linux, against glibc 2.28))
	src/abi/package/wheel.sh '$(PYTHON)' '$(DIST)' $(VERSION)

WINDOWS := x86_64-pc-windows-gnu
WINDOWS_CARGO = tests/cross/cargo.sh $(CARGO) '$(CACHE)' $(WINDOWS)
WINDOWS_BUILT = $(TARGET_DIR)/$(WINDOWS)/release
WINDOWS_DIST = $(DIST_FOLDER)/hearth-$(VERSION)-$(WINDOWS)

# Built on Linux, with MinGW.
dist-windows:
	$(WINDOWS_CARGO) build --release --locked $(ABI_CRATES) -p hearth-cli
	CARGO='$(CARGO)' src/abi/adapter/build.sh '$(WINDOWS_BUILT)/adapters' '$(WINDOWS_BUILT)/llama.dll' \
		x86_64-w64-mingw32-gcc $(WINDOWS_CARGO) rustc
	rm -rf '$(WINDOWS_DIST)' '$(WINDOWS_DIST).zip'
	install -D -t '$(WINDOWS_DIST)/bin' '$(WINDOWS_BUILT)/hearth.exe' '$(WINDOWS_BUILT)/llama.dll'
	install -D -m 644 -t '$(WINDOWS_DIST)/lib' '$(WINDOWS_BUILT)/libllama.dll.a'
	install -D '$(WINDOWS_BUILT)/llama_b9222.dll' '$(WINDOWS_DIST)/lib/hearth/b9222/llama.dll'
	install '$(WINDOWS_BUILT)/llama.dll' '$(WINDOWS_DIST)/lib/hearth/hearth.dll'
	cp -R '$(WINDOWS_BUILT)'/adapters/*/ '$(WINDOWS_DIST)/lib/hearth'
	install -D -m 644 -t '$(WINDOWS_DIST)/include' include/*.h
	@$(call install-docs,$(WINDOWS_DIST),--target $(WINDOWS))
	cd '$(DIST_FOLDER)' && python3 -m zipfile -c '$(WINDOWS_DIST).zip' $(notdir $(WINDOWS_DIST))

test-dist: dist python-tools
	PATH="$(CACHE)/venv/bin:$$PATH" tests/package/archive.sh '$(DIST).tar.gz'

# The wheel and the archive, as a user without Rust gets them, and on glibc 2.28 itself.
test-wheel: wheel
	HEARTH_TEST_WHEEL='$(WHEEL)' HEARTH_TEST_ARCHIVE='$(DIST).tar.gz' \
		$(PYTHON) -m pytest -o pythonpath=tests/conformance tests/package $(PYTEST_FLAGS)

test-dist-windows: dist-windows
	tests/package/windows.sh '$(WINDOWS_DIST).zip' '$(CACHE)'

# Builds the last commit from nothing: in a target folder that it has used before, Cargo would install old binaries.
test-cargo-install:
	tests/package/cargo_install.sh $(CARGO) --locked --profile $(PROFILE)
