"""Keeps llama-server on our library busy with 4 clients, some of whose requests are dropped. Usage: soak.py SECONDS

Fails on any error, on a known answer that changes, or if memory, threads or descriptors grow.
"""

import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import peers
from libraries import Library
from test_server import CHAT, PROMPTS, serve, wait_until

CLIENTS = 4
ROUNDS = 10
# The server's own cache of prompts grows up to 8 GiB by design, which would hide a leak.
OPTIONS = ["-np", CLIENTS, "-c", 256 * CLIENTS, "--cache-ram", 0]
ALLOWED_GROWTH = 1.03


def request(server, rng):
    prompt = " ".join(rng.choices(PROMPTS, k=rng.randint(1, 3)))
    kind = rng.choice(["completed", "cancelled", "known answer", "grammar", "chat"])
    match kind:
        case "completed":
            count = rng.randint(1, 12)
            answer = server.complete(prompt, count, temperature=0.8, ignore_eos=True, cache_prompt=True)
            assert answer["tokens_predicted"] == count, answer
        case "cancelled":
            with closing(
                server.events("/completion", {"prompt": prompt, "n_predict": 150, "ignore_eos": True})
            ) as events:
                assert all("error" not in event for event in islice(events, rng.randint(1, 4)))
        case "known answer":
            assert server.complete(PROMPTS[0], 1)["content"] == " Wednesday"
        case "grammar":
            assert server.complete(prompt, 8, grammar='root ::= "yes" | "no"')["content"] in ["yes", "no"]
        case "chat":
            events = list(server.events("/v1/chat/completions", CHAT | {"max_tokens": 4}))
            assert events[-1]["choices"][0]["finish_reason"] in ["length", "stop"], events
    return kind


def client(server, seed, deadline):
    rng, counts = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        counts[request(server, rng)] += 1
    return counts


def usage(process):
    folder = Path(f"/proc/{process}")
    status = (folder / "status").read_text()
    memory, threads = (int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in ["RssAnon", "Threads"])
    return round(memory / 1024, 1), threads, len(list((folder / "fd").iterdir()))


def main(seconds):
    counts, samples = Counter(), []
    with (
        serve(Library("1.0", ours=True), peers.smollm2("q8_0"), *OPTIONS) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        # Caches take memory when they are first written, so every slot is filled before anything is measured.
        list(pool.map(lambda slot: server.complete([5 + slot] * 250, 4, id_slot=slot), range(CLIENTS)))
        for turn in range(ROUNDS):
            deadline = time.monotonic() + seconds / ROUNDS
            jobs = [pool.submit(client, server, turn * CLIENTS + index, deadline) for index in range(CLIENTS)]
            counts = sum((job.result() for job in jobs), counts)
            wait_until(lambda: not any(slot["is_processing"] for slot in server.call("/slots")))
            time.sleep(1)
            samples.append(usage(server.process))
            print(f"{counts.total()} requests: (MiB, threads, descriptors) = {samples[-1]}", flush=True)
        errors = re.findall(r"(?m)^\S+ E .*", server.log(errors="replace"))
    print(dict(counts))
    assert not errors, errors
    early, last = [max(column) for column in zip(*samples[:3], strict=True)], samples[-1]
    assert last[0] <= early[0] * ALLOWED_GROWTH and last[1] <= early[1] and last[2] <= early[2], samples


if __name__ == "__main__":
    main(float(sys.argv[1]))
