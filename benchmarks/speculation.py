"""Decoding with drafts, against plain decoding.

    python -m benchmarks.speculation [--model NAME] [--draft NAME ...] [--rounds 7] [--tokens 48]

Each draft has its own engine, so what a head adds to every step counts against it. The engines
take turns, and so share the machine's moods. A first round, which is not counted, warms them up.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from unittest import mock

import uvloop

from benchmarks.models import model_file
from layershift import Engine
from layershift.core.request import Usage

CODE = """def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order.status != "paid":
            continue
        total += order.amount
        if largest is None or order.amount > largest.amount:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}
"""
TASKS = {
    "Code with a rename": f"Repeat this code, renaming `total` to `paid`.\n\n```python\n{CODE}```",
    "A story": "Write a story about a lighthouse keeper who finds something strange on the beach.",
}
PLAIN = "off"
Replies = dict[str, list[tuple[str, Usage]]]  # by draft


async def run(engine: Engine, task: str, tokens: int) -> tuple[str, Usage]:
    chat = engine.chat([{"role": "user", "content": task}], max_tokens=tokens, temperature=0)
    chunks = [chunk async for chunk in chat]
    assert chunks[-1].usage
    return "".join(chunk.text for chunk in chunks), chunks[-1].usage


async def run_by_step(
    engines: Mapping[str, Engine], task: str, tokens: int, streams: int = 1
) -> Replies:
    """Let engines of one shard take turns at each step, which resolves differences of 1%.

    A turn lasts until the engine starts its next step, so it includes drafts and all Python.
    """
    turn, began, spent = asyncio.Lock(), {}, defaultdict(list)

    def end_turn(way: str) -> None:
        if way in began:
            spent[way].append(time.perf_counter() - began.pop(way))
            turn.release()

    async def reply(way: str) -> list[tuple[str, Usage]]:
        loop = engines[way]._loaded.loop

        async def in_turn(batch, *others, execute=loop.executor.execute):
            end_turn(way)
            await turn.acquire()
            # The engine must not take its wait for the step's time, or drafts would seem cheap.
            began[way] = loop._in_flight._steps[batch.step].started = time.perf_counter()
            return await execute(batch, *others)

        with mock.patch.object(loop.executor, "execute", in_turn):
            found = await asyncio.gather(*(run(engines[way], task, tokens) for _ in range(streams)))
        end_turn(way)
        own_ms = 1000 * sum(spent[way][1:])
        return [(text, replace(usage, completion_ms=own_ms)) for text, usage in found]

    return dict(zip(engines, await asyncio.gather(*map(reply, engines)), strict=True))


async def run_by_reply(
    engines: Mapping[str, Engine], task: str, tokens: int, streams: int
) -> Replies:
    return {
        way: await asyncio.gather(*(run(engine, task, tokens) for _ in range(streams)))
        for way, engine in engines.items()
    }


def find(name: str) -> str | Path:
    """A built-in draft, a file, or one of the benchmarks' models."""
    return name if name in (PLAIN, "ngram", "mtp") or Path(name).exists() else model_file(name)


def row(plain: list[list[Usage]], own: list[list[Usage]]) -> str:
    """Each list has every round's replies."""
    plain_ms, own_ms = ([mean(u.completion_ms for u in r) for r in way] for way in (plain, own))
    ratios = [before / after for before, after in zip(plain_ms, own_ms, strict=True)]
    tokens = sum(usage.completion_tokens - 1 for usage in own[0])
    accepted = sum(usage.accepted_tokens for replies in own for usage in replies)
    drafted = sum(usage.drafted_tokens for replies in own for usage in replies)
    return (
        f"{1000 * tokens / median(own_ms):.1f} | {median(ratios):.3f} | "
        f"{min(ratios):.2f} to {max(ratios):.2f} | {accepted} of {drafted}"
    )


async def measure(given: argparse.Namespace) -> None:
    even = ",".join("1" for _ in given.device.split(","))
    settings = {"devices": given.device, "tensor_split": even, "snapshot_disk": 0, "context": 2048}
    if given.expert_cache is not None:
        settings |= {"expert_store": "disk", "expert_cache": given.expert_cache << 20}
    run_round = run_by_step if given.by_step else run_by_reply
    async with AsyncExitStack() as stack:
        engines = {}
        for way in (PLAIN, *given.draft):
            opening = Engine.open(find(given.model), draft=find(way), **settings)
            engines[way] = await stack.enter_async_context(opening)
            if given.no_lookup and way not in (PLAIN, "ngram"):
                engines[way]._loaded.speculation.lookup = None
        print("| Task | Draft | Tokens/s | Of plain | Rounds | Accepted of drafted |")
        print("|---|---|---:|---:|---|---:|")
        for name, task in TASKS.items():
            found, texts = defaultdict(list), set()
            for turn in range(1 + given.rounds):
                ordered = dict(list(engines.items())[:: -1 if turn % 2 else 1])
                served = await run_round(ordered, task, given.tokens, given.streams)
                for way, replies in served.items():
                    found[way].append([usage for _, usage in replies])
                    texts.update(text for text, _ in replies)
            if len(texts) > 1:
                raise SystemExit(f"The replies differ: {texts}")
            for way, rounds in found.items():
                figures = row(found[PLAIN][1:], rounds[1:])
                print(f"| {name} | {Path(way).name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-1.7b:Q8_0")
    parser.add_argument("--draft", nargs="+", default=["smollm2-135m:Q8_0", "ngram"])
    parser.add_argument("--no-lookup", action="store_true", help="without n-grams beside a draft")
    parser.add_argument("--device", default="cpu:0,cpu:1")
    parser.add_argument("--expert-cache", type=int, metavar="MIB", help="read experts from disk")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--by-step", action="store_true", help="take turns at each step")
    given = parser.parse_args()
    if given.by_step and "," in given.device:
        parser.error("--by-step takes one device")
    uvloop.run(measure(given))


if __name__ == "__main__":
    main()
