"""Prints a model's ids for a text, and its logits after each of the given ids, as JSON."""

import json
import sys

from llama_cpp import Llama

path, text, ids = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
llm = Llama(path, n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
llm.eval(ids)
print(json.dumps({"ids": llm.tokenize(text.encode(), special=True), "logits": llm.scores[: len(ids)].tolist()}))
