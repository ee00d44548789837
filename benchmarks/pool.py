"""What a budget that halves in mid-reply does to the pool, the memory and the reply. Over HTTP.

    python -m benchmarks.pool [MODEL] [--rounds 3]

The lower snapshot tiers are off, so that the memory of evicted prefixes leaves the process.
"""

import argparse
import asyncio
import random
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.models import model_file
from benchmarks.servers import OURS, Server, start
from benchmarks.snapshots import Client

CONVERSATIONS, TOKENS, PROMPT, REPLY = 4, 500, 200, 120


async def set_budget(http: aiohttp.ClientSession, nbytes: int) -> Any:
    async with http.put("/admin/shards/0/budget", json={"bytes": nbytes}) as response:
        if "error" in (status := await response.json()):
            raise SystemExit(status["error"]["message"])
        return status


async def one_round(server: Server, http: aiohttp.ClientSession, seed: int) -> dict[str, float]:
    client, choose, figures = Client(http), random.Random(seed), {}
    body = {"prompt": choose.choices(range(100, 400), k=PROMPT), "max_tokens": REPLY, "logprobs": 0}
    (shard,) = (await client.call("/admin/shards"))["shards"]
    whole = sum(shard[f"{kind}_bytes"] for kind in ("weight", "state", "scratch"))

    async def reply(changes: dict[int, tuple[str, int]]) -> list[float]:
        logprobs: list[float] = []
        async for event in client.events("/v1/completions", **body, cache_prompt=False):
            for choice in event["choices"]:
                logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
            if changes and len(logprobs) >= min(changes):
                name, nbytes = changes.pop(min(changes))
                before = server.process.memory_info().rss
                status = await set_budget(http, nbytes)
                if not status["sequences"]["running"]:
                    raise SystemExit("The reply ended before the budget changed.")
                figures[f"{name}: context"] = status["context"]
                figures[f"{name}: pause in ms"] = status["pause_ms"]
                figures[f"{name}: MB of RAM"] = (server.process.memory_info().rss - before) / 1e6
        return logprobs

    expected = await reply({})
    for _ in range(CONVERSATIONS):  # the reply's pages then lie beyond the smaller pool
        prompt = choose.choices(range(100, 400), k=TOKENS)
        await client.call("/v1/completions", prompt=prompt, max_tokens=1)
    if await reply({20: ("Halved", whole // 2), 60: ("Restored", whole)}) != expected:
        raise SystemExit("The reply has changed.")
    return figures


async def measure(model: Path, rounds: int) -> None:
    async with (
        start(*OURS, model, "--snapshot-ram", "0") as server,
        aiohttp.ClientSession(server.url) as http,
    ):
        print(f"Context at the start: {(await Client(http).call('/props'))['context']}")
        results = [await one_round(server, http, seed) for seed in range(rounds)]
    for name in results[0]:
        print(f"{name}: {median(figures[name] for figures in results):.1f}")
    print("Every logprob of every reply was the same.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-135m:Q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    asyncio.run(measure(model_file(given.model), given.rounds))
