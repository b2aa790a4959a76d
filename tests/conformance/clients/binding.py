"""Uses llama-cpp-python as an application does, and prints the results as JSON."""

import json
import sys

from llama_cpp import LLAMA_POOLING_TYPE_MEAN, Llama, LlamaGrammar

PROMPT = "The days of the week are Monday, Tuesday,"
OPTIONS = {"model_path": sys.argv[1], "n_ctx": 256, "n_threads": 2, "n_threads_batch": 2, "verbose": False}

llm = Llama(**OPTIONS)
results = {"completion": llm(PROMPT, max_tokens=8, temperature=0)["choices"][0]["text"]}

state = llm.save_state()
messages = [{"role": "user", "content": "What is the capital of France?"}]
chunks = llm.create_chat_completion(messages, max_tokens=7, temperature=0, stream=True)
results["chat"] = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

# The chat overwrote the cache, so only the restored state can continue the list.
llm.load_state(state)
llm.eval(llm.tokenize(b",", add_bos=False))
results["state"] = llm.detokenize([llm.sample(temp=0)]).decode()

grammar = LlamaGrammar.from_string('root ::= " " ("Berlin" | "Paris" | "Rome") "!"', verbose=False)
results["grammar"] = llm("The capital of France is", grammar=grammar, temperature=0)["choices"][0]["text"]
llm.close()

embedder = Llama(**OPTIONS, embedding=True, pooling_type=LLAMA_POOLING_TYPE_MEAN)
results["embeddings"] = embedder.embed([PROMPT, "Hello world"])
embedder.close()
print(json.dumps(results))
