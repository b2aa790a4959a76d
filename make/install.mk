.PHONY: build stage install

PREFIX ?= /usr/local
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
BUILT = $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
ADAPTERS = $(BUILT)/adapters
# An install tree inside the checkout, for the tests and the demo.
STAGE := $(CURDIR)/target/stage
ABI_CRATES := -p hearth-abi-v1 -p hearth-abi-b9222
C_FLAGS := -std=c11 -O2 -Wall -Wextra -Werror
# What a C program needs to build against the stage and to find its library when it runs.
STAGE_FLAGS := -I'$(STAGE)/include' -L'$(STAGE)/lib' -Wl,-rpath,'$(STAGE)/lib' -lllama -lm

ifeq ($(shell uname -s),Darwin)
SHARED := dylib
versioned = libllama.$(1).dylib
else
SHARED := so
versioned = libllama.so.$(1)
endif

# $(call install-library,BUILT NAME,FOLDER,MAJOR VERSION)
define install-library
install -d '$(2)'
install -m 755 '$(BUILT)/lib$(1).$(SHARED)' '$(2)/$(call versioned,$(3))'
ln -sf $(call versioned,$(3)) '$(2)/libllama.$(SHARED)'
endef

# $(call install-all,PREFIX)
define install-all
$(call install-library,llama,$(1)/lib,1)
$(call install-library,llama_b9222,$(1)/lib/hearth/b9222,0)
set -e; for adapter in '$(ADAPTERS)'/*/; do \
	folder='$(1)/lib/hearth/'"$$(basename "$$adapter")"; install -d "$$folder"; \
	install -m 755 "$${adapter}$(call versioned,0)" "$$folder"; ln -sf $(call versioned,0) "$$folder/libllama.$(SHARED)"; \
done
install -d '$(1)/bin' '$(1)/include' '$(1)/lib/hearth/ggml' '$(1)/lib/pkgconfig' '$(1)/lib/cmake/llama'
install -m 755 '$(BUILT)/hearth' '$(1)/bin'
$(if $(filter so,$(SHARED)),install -m 755 '$(BUILT)/libhearth_audit.so' '$(1)/lib/hearth')
install -m 644 include/*.h '$(1)/include'
install -m 644 $(GGML_LIBRARIES) '$(1)/lib/hearth/ggml'
install -m 644 src/abi/package/llama.pc '$(1)/lib/pkgconfig'
install -m 644 src/abi/package/*.cmake '$(1)/lib/cmake/llama'
endef

# Static, so that they can never be loaded in place of a real ggml.
GGML_LIBRARIES := $(TARGET_DIR)/ggml/libggml.a $(TARGET_DIR)/ggml/libggml-base.a

$(TARGET_DIR)/ggml/lib%.a: src/abi/ggml/%.c $(wildcard include/ggml*.h)
	@mkdir -p $(@D)
	@$(CC) $(C_FLAGS) -fPIC -Iinclude -c $< -o $(@:.a=.o)
	@$(AR) rcs $@ $(@:.a=.o)

# The development profile shares the build that `cargo test` makes.
BUILD_WHAT = $(if $(filter dev,$(PROFILE)),--workspace --all-targets,$(ABI_CRATES) -p hearth-cli -p hearth-audit)

build: $(GGML_LIBRARIES)
	$(CARGO) build --profile $(PROFILE) $(BUILD_WHAT)
	CARGO='$(CARGO)' src/abi/adapter/build.sh '$(ADAPTERS)' '$(BUILT)/libllama.$(SHARED)' '$(CC)' \
		$(CARGO) rustc --target-dir '$(TARGET_DIR)/adapter-objects'

stage: build
	@$(call install-all,$(STAGE))

install: build
	$(call install-all,$(DESTDIR)$(PREFIX))
