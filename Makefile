# Each file in make/ holds the targets of one topic.

CARGO ?= cargo
PROFILE ?= release
# Peers, tools and models that the slower checks download or build. Never inside the checkout.
CACHE := $(or $(HEARTH_TEST_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hearth)
PYTHON := $(CACHE)/venv/bin/python

.DEFAULT_GOAL := stage
.NOTPARALLEL:

include $(sort $(wildcard make/*.mk))
