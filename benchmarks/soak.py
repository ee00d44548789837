"""Many clients, good and bad, on a server with a tiny model over two shards.

python -m benchmarks.soak [--requests 10000] [--clients 200]
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.crowd import COMPLETIONS, Crowd, check_status, make_cases
from benchmarks.servers import SERVE, Server, start
from layershift import Engine

MODEL = Path(__file__).parents[1] / "tests/data/llama.gguf"
CONTEXT = 4096  # its trained length, so one sequence can ask for every page
CORES = sorted(os.sched_getaffinity(0))
DEVICES = f"cpu:{CORES[0]},cpu:{CORES[-1]}"
FLAGS = [MODEL, "--device", DEVICES, "--boundaries", 3]
FLAGS += ["-c", CONTEXT, "--snapshot-ram", "16M", "--snapshot-disk", "16M"]
PHASES = 5


async def status_of(http: aiohttp.ClientSession) -> dict:
    async with http.get("/admin/shards") as response:
        return await response.json()


async def lag_bounds(http: aiohttp.ClientSession) -> str:
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    (family,) = (each for each in families if each.name == "layershift_event_loop_lag_seconds")
    buckets = [(float(s.labels["le"]), s.value) for s in family.samples if "le" in s.labels]
    count = buckets[-1][1]
    bounds = (next(le for le, n in buckets if n >= share * count) for share in (0.5, 0.99, 1))
    shown = "median ≤ {:g} ms, 99th percentile ≤ {:g} ms, worst ≤ {:g} ms"
    within = dict(buckets)[0.02] / count
    return shown.format(*(1000 * le for le in bounds)) + f"; {within:.2%} of {count:.0f} ≤ 20 ms"


async def complete(http: aiohttp.ClientSession, prompt: list[int], tokens: int) -> None:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "cache_prompt": False}
    async with http.post(COMPLETIONS, json=body) as response:
        await check_status(response)
        await response.read()


async def bytes_never_returned(http: aiohttp.ClientSession) -> int:
    """A prompt that needs every page drives out all that is merely cached."""
    async with asyncio.timeout(120):
        while any((await status_of(http))["sequences"].values()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await complete(http, [7] * (CONTEXT - 1), 1)
    return (await status_of(http))["snapshots"]["device"]["bytes"]


async def soak(server: Server, http: aiohttp.ClientSession, requests: int, clients: int) -> bool:
    crowd = Crowd(server.url, http, await make_cases(MODEL, min(300, requests // 4)))
    started = time.perf_counter()
    print("Requests  Seconds  Resident MiB  Of that, snapshots  Open files")
    for phase in range(1, PHASES + 1):
        await crowd.run(requests // PHASES, clients)
        kept = (await status_of(http))["snapshots"]["memory"]["bytes"]
        print(
            f"{phase * (requests // PHASES):8} {time.perf_counter() - started:8.1f} "
            f"{server.process.memory_info().rss / 2**20:13.1f} {kept / 2**20:19.1f} "
            f"{server.process.num_fds():11}"
        )
    print("Right:", ", ".join(f"{n} {kind}" for kind, n in crowd.outcomes.most_common()))
    print(f"Wrong: {crowd.faults.total()}", *(f"\n  {n} x {f}" for f, n in crowd.faults.items()))
    print("Event loop lag:", await lag_bounds(http))
    print("Bytes of pages that never returned:", lost := await bytes_never_returned(http))
    return not (crowd.faults or lost)


async def scaling(http: aiohttp.ClientSession, clients: int, rounds: int) -> None:
    """The same work through the server, and straight through an engine."""

    async def timed(
        ask: Callable[[list[int], int], Awaitable[None]], length: int, streams: int
    ) -> float:
        times = []
        for _ in range(rounds):
            prompts = [random.choices(range(10, 500), k=length) for _ in range(streams)]
            started = time.perf_counter()
            await asyncio.gather(*(ask(prompt, 16) for prompt in prompts))
            times.append(1000 * (time.perf_counter() - started))
        return min(times)

    await (await http.post("/admin/resize", json={"boundaries": [3]})).read()
    settings = {"devices": DEVICES, "boundaries": [3], "context": CONTEXT, "snapshot_disk": 0}
    async with Engine.open(MODEL, **settings) as engine:

        async def direct(prompt: list[int], tokens: int) -> None:
            options = {"max_tokens": tokens, "ignore_eos": True, "cache_prompt": False}
            async for _ in engine.complete(prompt, **options):
                pass

        print(f"{'':26}Server ms  Engine alone ms")
        for length, streams in (400, 1), (4000, 1), (20, max(1, clients // 10)), (20, clients):
            served = await timed(lambda *asked: complete(http, *asked), length, streams)
            alone = await timed(direct, length, streams)
            print(f"{streams:4} x {length:4} prompt tokens {served:9.1f} {alone:16.1f}")


async def main(requests: int, clients: int, rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        # A queue that the crowd just about fills, so that some are refused.
        async with (
            start(*SERVE, *FLAGS, "--cache-dir", cache, "--max-queue", clients) as server,
            aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http,
        ):
            is_sound = await soak(server, http, requests, clients)
            await scaling(http, clients, rounds)
    return is_sound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5, help="of each scaling measurement")
    raise SystemExit(0 if uvloop.run(main(**vars(parser.parse_args()))) else 1)
