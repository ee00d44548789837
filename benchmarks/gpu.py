"""Check the kernels and time a model of Llama 2 7B's shape, with no download, in eight minutes.

python -m benchmarks.gpu [--device cuda:0,cuda:1] [-o gpu.json]
python -m benchmarks.gpu --device cpu --tiny

Each part runs in a process of its own and reports as it goes, since a fault on a GPU ends its
process: what was measured until then is kept, and the next part starts afresh.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from layershift import Engine, LayershiftError
from layershift.core.devices import Device
from layershift.core.request import Chunk, Usage
from layershift.shards.devices import find_devices, peer_links
from layershift.shards.report import MachineReport, failed_tests

Json = dict[str, Any]
Part = Callable[[], AsyncGenerator[Json, None]]

SECONDS = 440  # for all parts, which leaves time to start and to write the model
STREAMS = 8
SHORT_PROMPT = 8


class Load(NamedTuple):
    shape: str
    prompt_tokens: int
    reply_tokens: int
    repeats: int
    probe_bytes: int  # far more than a cache holds


FULL = Load("llama2-7b", 512, 128, 3, 1 << 30)  # as llama-bench's pp512 and tg128
TINY = Load("llama-tiny", 32, 8, 1, 1 << 24)


async def check_device(device: Device, load: Load) -> AsyncGenerator[Json, None]:
    report = MachineReport()
    await report.examine([str(device)], lambda doing: None, lambda: None)
    (found,) = report.data()["devices"]
    yield {"bytes_per_second": memory_bandwidth(device, load.probe_bytes)}
    differ = [test["case"] for test in failed_tests(found)]
    yield {"trials_agree": len(found["self_tests"]) - len(differ), "trials_differ": differ}
    if differ:
        yield {"failure": "Kernels differ from the reference."}


def memory_bandwidth(device: Device, nbytes: int) -> float:
    """The better of reading and copying, since neither reaches the limit on every device."""
    import torch

    source = torch.ones(nbytes // 4, device="cpu" if device.kind == "cpu" else str(device))
    target = torch.empty_like(source)

    def rate(work: Callable[[], torch.Tensor], moved: int, rounds: int = 20) -> float:
        started = time.perf_counter()
        results = [work() for _ in range(rounds)]
        results[-1].view(-1)[0].item()  # waits for the device
        return rounds * moved / (time.perf_counter() - started)

    ways = (source.sum, nbytes), (partial(target.copy_, source), 2 * nbytes)
    return max(rate(*way) for way in ways for _ in range(3))


async def time_layout(
    path: Path, devices: Sequence[Device], load: Load, bandwidths: Sequence[float | None]
) -> AsyncGenerator[Json, None]:
    layers, shards = SHAPES[load.shape].layers, len(devices)
    boundaries = [layers * (shard + 1) // shards for shard in range(shards)]
    names = list(map(str, devices))
    yield {"devices": names, "boundaries": boundaries}
    if links := peer_links(list(dict.fromkeys(devices))):
        yield {"links": {f"{source} to {target}": way for (source, target), way in links.items()}}
    started = time.perf_counter()
    settings = {"devices": names, "boundaries": boundaries, "context": 2048, "parallel": STREAMS}
    async with Engine.open(path, snapshot_disk=0, **settings) as engine:
        yield {"load_seconds": time.perf_counter() - started}
        yield {"fallbacks": engine.properties()["fallbacks"]}

        prefill = partial(usage_of, engine, load.prompt_tokens, 1)
        ms = statistics.median([u.prompt_ms for u in await repeated(prefill, load.repeats)])
        yield {"prefill_tokens_per_second": 1000 * load.prompt_tokens / ms}

        decode = partial(usage_of, engine, SHORT_PROMPT, 1 + load.reply_tokens)
        ms = statistics.median([u.completion_ms for u in await repeated(decode, load.repeats)])
        speed = 1000 * load.reply_tokens / ms
        yield {"decode_tokens_per_second": speed}
        if least := least_token_seconds(engine, load, bandwidths):
            yield {"share_of_bandwidth": speed * least}

        for _ in range(2):  # the first warms up
            started = time.perf_counter()
            usages = await asyncio.gather(*(decode() for _ in range(STREAMS)))
        speed = sum(u.completion_tokens for u in usages) / (time.perf_counter() - started)
        yield {f"tokens_per_second_of_{STREAMS}_streams": speed}

        if shards > 1:
            yield await time_move(engine, [boundaries[0] - 1, *boundaries[1:]], load)


def stream(engine: Engine, prompt_tokens: int, reply_tokens: int) -> AsyncGenerator[Chunk, None]:
    """The prompt is new each time, so that no cache helps."""
    prompt = random.choices(range(engine.properties()["vocabulary"]), k=prompt_tokens)
    return engine.complete(prompt, max_tokens=reply_tokens, temperature=0, ignore_eos=True)


async def usage_of(engine: Engine, prompt_tokens: int, reply_tokens: int) -> Usage:
    (usage,) = [c.usage async for c in stream(engine, prompt_tokens, reply_tokens) if c.usage]
    return usage


async def repeated(request: Callable[[], Awaitable[Usage]], times: int) -> list[Usage]:
    await request()  # kernels compile and graphs are captured at their first use
    return [await request() for _ in range(times)]


def least_token_seconds(engine: Engine, load: Load, bandwidths: Sequence[float | None]) -> float:
    """How long it takes just to read the weights that one token needs; 0 if that is unknown."""
    sizes = [shard["weight_bytes"] for shard in engine.status()["shards"]]
    sizes[0] -= next(SHAPES[load.shape].tensors()).nbytes  # the embedding: one row is read
    times = [size / rate for size, rate in zip(sizes, bandwidths, strict=True) if rate]
    return sum(times) if len(times) == len(sizes) else 0.0


async def time_move(engine: Engine, boundaries: list[int], load: Load) -> Json:
    """Move a layer under a running reply. The stall is what its reader sees, captures included."""
    move: asyncio.Task[Json] | None = None
    stall, since_move = 0.0, 0
    while since_move < load.reply_tokens:  # a quick model may need several replies
        arrivals = []
        async with aclosing(stream(engine, load.prompt_tokens, 1024)) as chunks:
            async for _ in chunks:
                arrivals.append(time.perf_counter())
                move = move or asyncio.create_task(engine.resize(boundaries))
                since_move += move.done()
                if since_move == load.reply_tokens:
                    break
        stall = max([stall, *(later - earlier for earlier, later in pairwise(arrivals))])
    assert move
    moved = move.result()
    figures = {key: moved[key] for key in ("moved_layers", "moved_bytes", "pause_ms", "total_ms")}
    return figures | {"longest_stall_ms": 1000 * stall}


def run_apart(part: Part, seconds: float) -> Json:
    """All that a part reports before it ends, fails or runs out of time."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(part, sender))
    with closing(sender):
        process.start()
    results: Json = {}
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            results |= receiver.recv()
        results["failure"] = f"Stopped after {seconds:.0f} s."
    except EOFError:
        process.join(max(1, deadline - time.monotonic()))
        if process.exitcode:
            results.setdefault("failure", f"Its process ended with status {process.exitcode}.")
    finally:
        receiver.close()
        process.kill()
        process.join()
    return results


def _report(part: Part, sender: Connection) -> None:
    async def relay() -> None:
        async for figures in part():
            sender.send(figures)

    try:
        uvloop.run(relay())
    except Exception as error:
        sender.send({"failure": f"{type(error).__name__}: {error}"})
        raise


def run_all(devices: list[Device], load: Load, path: Path, output: Path | None) -> dict[str, Json]:
    layouts = {"one shard": devices[:1], "two shards on one device": devices[:1] * 2}
    if len(devices) > 1:
        layouts["all devices"] = devices
    results: dict[str, Json] = {}
    deadline = time.monotonic() + SECONDS

    def run(title: str, part: Part, until: float, parts_left: int) -> None:
        # An early part gets more than its share: it compiles kernels that the others find cached.
        seconds = max(0, until - time.monotonic()) * 2 / (parts_left + 1)
        print(title, flush=True)
        results[title] = run_apart(part, seconds)
        for name, value in results[title].items():
            print(f"  {name.replace('_', ' '):<32}{_show(value)}", flush=True)
        if output:
            output.write_text(json.dumps(results, indent=2) + "\n")

    checks_end = deadline - SECONDS / 2
    for done, device in enumerate(devices):
        run(str(device), partial(check_device, device, load), checks_end, len(devices) - done)
    for done, (title, shards) in enumerate(layouts.items()):
        bandwidths = [results[str(device)].get("bytes_per_second") for device in shards]
        part = partial(time_layout, path, shards, load, bandwidths)
        run(title, part, deadline, len(layouts) - done)
    return results


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    if isinstance(value, dict):
        return ", ".join(f"{k} {_show(v)}" for k, v in value.items() if v is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(_show, value)) or "none"
    return f"{value:,}" if isinstance(value, int) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", metavar="LIST", help="default: every GPU")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this command")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write JSON")
    asked = parser.parse_args()
    load = TINY if asked.tiny else FULL
    try:
        found = dict.fromkeys(find_devices(asked.device))
        if not (devices := [device for device in found if asked.device or device.kind == "cuda"]):
            raise SystemExit("No GPU was found. To try this command, add --device cpu --tiny.")
        if asked.output:
            asked.output.write_text("{}\n")  # better to fail now than after the first part
        with tempfile.TemporaryDirectory() as folder:
            path = write_random_model(load.shape, Path(folder, f"{load.shape}.gguf"))
            results = run_all(devices, load, path, asked.output)
    except (LayershiftError, OSError) as error:
        raise SystemExit(str(error)) from error
    if failed := [title for title, figures in results.items() if "failure" in figures]:
        raise SystemExit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
