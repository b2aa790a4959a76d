.PHONY: demo

DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_PROMPT ?= In two sentences, what is a hearth?
DEMO_FILE = $(TARGET_DIR)/demo/$(subst /,--,$(DEMO_MODEL)).gguf
# The shell reads the prompt from the environment, so that it may hold quotes.
export DEMO_PROMPT

# Downloads and converts a small model, once, and streams its answer from a C program.
demo: stage
	@mkdir -p '$(dir $(DEMO_FILE))'
	@test -f '$(DEMO_FILE)' || '$(STAGE)/bin/hearth' convert '$(DEMO_MODEL)' --output '$(DEMO_FILE)'
	$(CC) $(C_FLAGS) examples-c/simple.c $(STAGE_FLAGS) -o '$(dir $(DEMO_FILE))simple'
	'$(dir $(DEMO_FILE))simple' '$(DEMO_FILE)' "$$DEMO_PROMPT"
