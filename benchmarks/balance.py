"""Pipelining, the balancer and live moves, on two cores.

    python -m benchmarks.balance [pipeline] [contention] [steady] [move]

Needs cores 0 and 1 to itself. All four parts take about twelve minutes.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from benchmarks.models import model_file
from layershift import Engine

BOTH, STREAMS = "cpu:0,cpu:1", 16
BUSY_LOOP = "import os; os.sched_setaffinity(0, {1})\nwhile True: pass"


def open_engine(
    model: Path, devices: str = BOTH, **more: Any
) -> AbstractAsyncContextManager[Engine]:
    return Engine.open(model, devices=devices, snapshot_disk=0, **more)


async def generate(engine: Engine, prompt_tokens: int, count: int, arrivals: list[float]) -> None:
    prompt = random.choices(range(100, 30_000), k=prompt_tokens)
    async for _ in engine.complete(prompt, max_tokens=count, ignore_eos=True, temperature=0):
        arrivals.append(time.perf_counter())


@asynccontextmanager
async def streams(engine: Engine, count: int = STREAMS) -> AsyncIterator[list[float]]:
    """Keeps so many replies going, and gives the time of every token."""
    arrivals: list[float] = []

    async def client() -> None:
        while True:
            await generate(engine, 4, random.randint(100, 150), arrivals)

    clients = [asyncio.create_task(client()) for _ in range(count)]
    try:
        await asyncio.sleep(1)
        yield arrivals
    finally:
        for task in clients:
            task.cancel()
        await asyncio.gather(*clients, return_exceptions=True)


async def rate(arrivals: list[float], seconds: float) -> float:
    before = len(arrivals)
    await asyncio.sleep(seconds)
    return (len(arrivals) - before) / (arrivals[-1] - arrivals[before - 1])


@contextmanager
def busy_loop_on_core_1() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY_LOOP]) as process:
        try:
            yield
        finally:
            process.kill()


def ends(engine: Engine) -> list[int]:
    return [shard["end"] for shard in engine.status()["shards"]]


def report_moves(engine: Engine, since: float, when: str) -> None:
    moves = [move for move in engine.balancer()["decisions"] if move["time"] > since]
    print(f"{when}: {len(moves)} move(s), ending at {ends(engine)}")
    for move in moves:
        print(
            f"  after {move['time'] - since:.1f} s to {move['to']}: {move['reason']} Predicted "
            f"{move['predicted_gain']:.2f}x, achieved {move['achieved_gain'] or 0:.2f}x, "
            f"{move['outcome']}."
        )


def report_ratio(what: str, pairs: list[tuple[float, float]]) -> None:
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    ratios = " ".join(f"{a / b:.2f}" for a, b in pairs)
    ratio = median(a / b for a, b in pairs)
    print(f"{what}: {ratio:.2f}x ({ours:.0f} against {theirs:.0f} tokens/s; rounds {ratios})")


async def streams_rate(engine: Engine, count: int = STREAMS) -> float:
    async with streams(engine, count) as arrivals:
        return await rate(arrivals, 3)


async def prompt_rate(engine: Engine) -> float:
    started = time.perf_counter()
    await generate(engine, 1024, 1, [])
    return 1024 / (time.perf_counter() - started)


async def pipeline(model: Path) -> None:
    # Each would take the other for external load, so the balancer is off.
    async with open_engine(model, balance=False) as two, open_engine(model, "cpu:0") as one:
        for name, work in (
            ("2 streams", partial(streams_rate, count=2)),
            ("16 streams", streams_rate),
            ("A prompt of 1,024 tokens", prompt_rate),
        ):
            report_ratio(
                f"{name}, two cores over one",
                [(await work(two), await work(one)) for _ in range(5)],
            )


async def contention(model: Path) -> None:
    async with open_engine(model) as engine, streams(engine) as arrivals:
        await asyncio.sleep(10)
        even, since = ends(engine), time.time()
        with busy_loop_on_core_1():
            await asyncio.sleep(30)
            report_moves(engine, since, f"From {even}, 30 s with a busy loop")
            balanced, halves = ends(engine), [even[-1] // 2, even[-1]]
            rounds: list[list[float]] = []
            for _ in range(11):  # each core's speed drifts, so many short rounds
                rounds.append([])
                for layout in halves, balanced, even:
                    await engine.resize(layout)
                    rounds[-1].append(await rate(arrivals, 2.5))
            report_ratio(
                f"Its layout over {halves}, even in layers", [(b, a) for a, b, _ in rounds]
            )
            report_ratio(f"Its layout over {even}, even in time", [(b, c) for _, b, c in rounds])
            engine.balancer(enabled=True)
            await asyncio.sleep(3)
        since = time.time()
        await asyncio.sleep(30)
        report_moves(engine, since, "30 s after it ended")


async def steady(model: Path) -> None:
    since = time.time()
    async with open_engine(model) as engine, streams(engine):
        await asyncio.sleep(300)
        report_moves(engine, since, "Five minutes of 16 streams")


async def move(model: Path) -> None:
    async with open_engine(model, boundaries=[20]) as engine:
        arrivals: list[float] = []
        stream = asyncio.create_task(generate(engine, 2000, 6000, arrivals))
        while len(arrivals) < 20:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        usual, pauses, worst = median(b - a for a, b in pairwise(arrivals)), [], []
        for boundary in (12, 20) * 3:
            first = len(arrivals) - 1
            pauses.append((await engine.resize([boundary]))["pause_ms"])
            await asyncio.sleep(0.5)
            worst.append(max(b - a for a, b in pairwise(arrivals[first:])) / usual)
        stream.cancel()
        print(
            f"Six moves of 8 layers at 2,000 tokens: pause {median(pauses):.1f} ms (at most "
            f"{max(pauses):.1f}); worst gap {max(worst):.1f}x the median of {1000 * usual:.0f} ms"
        )


def main() -> None:
    parts = {part.__name__: part for part in (pipeline, contention, steady, move)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--model", default="smollm2-360m:Q8_0")
    arguments = parser.parse_args()
    for name in arguments.parts:
        uvloop.run(parts[name](model_file(arguments.model)))


if __name__ == "__main__":
    main()
