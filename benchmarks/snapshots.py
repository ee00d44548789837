"""What snapshots save a long conversation, and what saving one costs a running stream. Over HTTP.

    python -m benchmarks.snapshots [MODEL] [--tokens 4000] [--rounds 3]

LAYERSHIFT_THREADS=1 leaves a core free for the save.

Each round has a server and a folder of its own. The restart finds the file in the page cache,
unless --drop-page-cache is given (Linux).
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.models import model_file
from benchmarks.servers import OURS, start

Json = dict[str, Any]
Figures = dict[str, list[float]]

ROUTE = "/admin/snapshots"
WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by")
TURNS, REPLY_TOKENS, STEPS = 8, 8, 40
SPARE_TOKENS = 500  # in the pool: room for later turns, but not for a second conversation
COLD = "Cold"
SOURCES = {
    "device": "From the device",
    "memory": "From host memory",
    "disk": "From disk, restarted",
}


class Client:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def call(self, route: str, **body: object) -> Any:
        async with self._http.request("POST" if body else "GET", route, json=body or None) as reply:
            return await reply.json()

    async def events(self, route: str, **body: object) -> AsyncIterator[Json]:
        body |= {"stream": True, "temperature": 0, "stream_options": {"include_usage": True}}
        async with self._http.post(route, json=body | {"ignore_eos": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise SystemExit(event["error"]["message"])
                    yield event

    async def turn(self, messages: list[Json], question: str, **more: object) -> tuple[float, Json]:
        """Adds a question and its reply. Gives the ms until the first token, and the usage."""
        messages.append({"role": "user", "content": question})
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, **more}
        started, first, text = time.perf_counter(), 0.0, ""
        async for event in self.events("/v1/chat/completions", **body):
            for choice in event["choices"]:
                text += choice["delta"].get("content") or ""
            if text and not first:
                first = 1000 * (time.perf_counter() - started)
        messages.append({"role": "assistant", "content": text})
        return first, event["usage"]

    async def wait_until_in(self, tier: str, tokens: int) -> None:
        for _ in range(600):
            listed = (await self.call(ROUTE))["snapshots"]
            tiers = {entry["tier"] for entry in listed if entry["tokens"] >= tokens}
            if tier in tiers and (tier == "device" or "device" not in tiers):
                return
            await asyncio.sleep(0.1)
        raise SystemExit(f"The conversation is not in the {tier} tier: {listed}")


@asynccontextmanager
async def server(model: Path, folder: str, tokens: int) -> AsyncIterator[Client]:
    flags = "--cache-dir", folder, "--snapshot-disk", "10G", "-c", tokens + SPARE_TOKENS
    async with (
        start(*OURS, model, *flags) as started,
        aiohttp.ClientSession(
            started.url, raise_for_status=True, timeout=aiohttp.ClientTimeout()
        ) as http,
    ):
        client = Client(http)
        await client.turn([], "Hello", cache_prompt=False)  # warms up
        yield client


async def conversation(client: Client, tokens: int) -> list[Json]:
    """Of about that many tokens, judging by a sample of its first messages."""

    def messages(turns: int, words: int) -> list[Json]:
        roles = ["user", "assistant"] * turns
        return [{"role": r, "content": " ".join(random.choices(WORDS, k=words))} for r in roles]

    async def count(turns: int, words: int) -> int:
        _, usage = await client.turn(messages(turns, words), "Go on.", cache_prompt=False)
        return int(usage["prompt_tokens"])

    bare = await count(TURNS, 1)
    per_word = (await count(1, 41) - await count(1, 1)) / 80
    return messages(TURNS, 1 + max(0, round((tokens - bare) / per_word / (2 * TURNS))))


async def next_turn(client: Client, messages: list[Json], tier: str, figures: Figures) -> int:
    await client.wait_until_in(tier, known := int(figures["Tokens in the conversation"][-1]))
    ms, usage = await client.turn(messages, "And what follows from that?")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    if cached < known - 1:
        raise SystemExit(f"Only {cached} of {known} tokens came from the {tier}.")
    figures[SOURCES[tier]].append(ms)
    return int(usage["prompt_tokens"] - cached)


async def save_while_streaming(client: Client, messages: list[Json], figures: Figures) -> None:
    """A pin of what the device holds: it is read from the pool, checksummed, written and synced."""
    await client.call(ROUTE, name="benchmark", messages=messages)  # computes any last tokens
    arrivals, saving, began = [], None, 0
    body = {"prompt": "Once", "logprobs": 0, "cache_prompt": False}
    async with aclosing(client.events("/v1/completions", **body)) as events:
        async for _ in events:
            arrivals.append(time.perf_counter())
            if len(arrivals) == STEPS:
                saving = asyncio.create_task(
                    client.call(ROUTE, name="benchmark", messages=messages)
                )
                began = len(arrivals) - 1
            elif saving and saving.done():
                break
    if not (saving and saving.done()):
        raise SystemExit("The stream ended before the save did.")
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals)]
    figures["Snapshot, MB"].append(saving.result()["bytes"] / 1e6)
    figures["Saving it, ms"].append(sum(gaps[began:]))
    figures["Median step before the save, ms"].append(median(gaps[:began]))
    figures["Worst gap before the save, ms"].append(max(gaps[:began]))
    figures["Worst gap during the save, ms"].append(max(gaps[began:]))


def drop_page_cache(folder: str) -> None:
    for path in Path(folder).glob("snapshots/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def one_round(model: Path, tokens: int, drop: bool, figures: Figures) -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with server(model, folder, tokens) as client:
            messages = await conversation(client, tokens)
            ms, usage = await client.turn(messages, "And what follows from that?")
            figures[COLD].append(ms)
            figures["Tokens in the conversation"].append(usage["prompt_tokens"])
            computed = await next_turn(client, messages, "device", figures)
            figures["Tokens computed in a later turn"].append(computed)
            # A prompt that fills the pool, so that none of the conversation's pages stay.
            filler = random.choices(range(100, 250), k=tokens + SPARE_TOKENS - 32)
            await client.call("/v1/completions", prompt=filler, max_tokens=1, cache_prompt=False)
            await next_turn(client, messages, "memory", figures)
        if drop:
            await asyncio.to_thread(drop_page_cache, folder)
        async with server(model, folder, tokens) as client:
            await next_turn(client, messages, "disk", figures)
            await save_while_streaming(client, messages, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-360m:Q8_0")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--drop-page-cache", action="store_true")
    given = parser.parse_args()
    model, figures = model_file(given.model), defaultdict(list)
    for _ in range(given.rounds):
        asyncio.run(one_round(model, given.tokens, given.drop_page_cache, figures))

    def row(label: str, found: list[float]) -> str:
        return f"| {label} | {median(found):,.1f} | {min(found):,.1f} to {max(found):,.1f} |"

    print("| First token | ms | Rounds | Sooner than cold |\n|---|---:|---|---:|")
    cold = median(figures[COLD])
    for label in (COLD, *SOURCES.values()):
        found = figures.pop(label)
        print(row(label, found), f"{cold / median(found):.0f}× |")
    print("\n| | Median | Rounds |\n|---|---:|---|")
    print(*(row(label, found) for label, found in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
