"""What `benchmarks.gpu` measures. Each part yields its figures as they come."""

from __future__ import annotations

import asyncio
import statistics
import time
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.random_model import write_unsynced
from benchmarks.shapes import SHAPES
from layershift import Engine
from layershift.cli.bench import natural_text
from layershift.core.devices import Device
from layershift.core.errors import ConflictError, SettingError
from layershift.core.request import Chunk, Usage
from layershift.shards.devices import find_devices, free_memory, peer_links
from layershift.shards.report import describe_software

Json = dict[str, Any]
Figures = AsyncGenerator[Json, None]

SHORT_PROMPT = 8
_WARM_UP_TOKENS = 8  # kernels load and graphs are captured in a batch size's first steps
_PROFILED_STEPS, _PROFILED_STREAMS = 16, 8
_CACHED_SHARE = 0.5  # of Qwen3-30B-A3B's experts: what a card of 12 GB has room for
_GREEDY: Json = {"temperature": 0}
# A random model's greedy reply repeats a few tokens, whose experts would always be in the cache.
_VARIED: Json = {"temperature": 2, "top_k": 100, "top_p": 1, "min_p": 0}


class Load(NamedTuple):
    shapes: tuple[str, ...]
    prompt: int  # tokens
    reply: int
    depth: int  # tokens in the context, for the long prefill and the second decode
    streams: tuple[int, ...]
    repeats: int
    probe_bytes: int  # far more than a cache holds

    @property
    def context(self) -> int:
        needed = max(self.depth + self.reply, max(self.streams) * (SHORT_PROMPT + self.reply + 16))
        return needed + self.prompt


def prefill_name(tokens: int) -> str:
    return f"prefill of {tokens}"


def decode_name(depth: int) -> str:
    return f"decode at depth {depth}"


def streams_name(count: int) -> str:
    return f"{count} streams"


async def describe_machine(typed: str | None, load: Load) -> Figures:
    devices = [d for d in dict.fromkeys(find_devices(typed)) if typed or d.kind == "cuda"]
    if not devices:
        raise SettingError("No GPU was found. To try this command, add --device cpu --tiny.")
    if any(device.node for device in devices):
        raise SettingError("This command measures one machine. Run it on the node.")
    software, free = describe_software(), free_memory(devices)
    yield {"versions": software["versions"], "gpus": [g["name"] for g in software["nvidia_smi"]]}
    yield {"devices": [device.label for device in devices]}
    yield {"links": {f"{a} to {b}": path for (a, b), path in peer_links(devices).items()}}
    yield {"free_bytes": {str(device): free[device.memory] for device in devices}}
    yield {"bytes_per_second": {str(d): memory_bandwidth(d, load.probe_bytes) for d in devices}}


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


async def write_model(shape: str, path: Path) -> Figures:
    started = time.perf_counter()
    write_unsynced(shape, path)
    yield {"write_seconds": time.perf_counter() - started}


async def time_model(
    shape: str, path: Path, shards: Sequence[tuple[str, int]], load: Load, bandwidths: Json
) -> Figures:
    """`shards` has each device and its boundary. There are two or more, for the move."""
    devices, boundaries = map(list, zip(*shards, strict=True))
    yield {"devices": devices, "boundaries": boundaries}
    settings = {"context": load.context, "parallel": max(load.streams), "snapshot_disk": 0}
    settings |= {"devices": devices, "boundaries": boundaries, "expert_store": "resident"}
    started = time.perf_counter()
    try:
        async with Engine.open(path, snapshot_ram=0, **settings) as engine:
            # A first start also compiles the kernels, tests them and times them.
            yield {"start_seconds": time.perf_counter() - started}
            yield {key: engine.properties()[key] for key in ("kernels", "fallbacks")}
            speeds: dict[str, float] = {}
            async for name, speed in _speeds(engine, load):
                speeds[name] = speed
                yield {"tokens_per_second": speeds}
            least = _least_token_seconds(engine, shape, bandwidths)
            yield {"share_of_bandwidth": speeds[decode_name(0)] * least}
            yield {"move": await _time_move(engine, boundaries, load)}
            async for figures in _profiles(engine, load):  # last, since tracing slows later steps
                yield figures
    except SettingError as error:
        if "does not fit" not in str(error):
            raise
        yield {"skipped": str(error)}


async def time_offloaded(shape: str, path: Path, device: str, load: Load) -> Figures:
    """A mixture on one device, with its experts in host memory and a cache of half of them."""
    total = sum(tensor.nbytes for tensor in SHAPES[shape].tensors() if "_exps" in tensor.name)
    settings: Json = {"context": load.context, "parallel": max(load.streams), "devices": device}
    settings |= {"expert_store": "host", "expert_cache": int(total * _CACHED_SHARE)}
    started = time.perf_counter()
    try:
        async with Engine.open(path, snapshot_ram=0, snapshot_disk=0, **settings) as engine:
            yield {"devices": [device], "start_seconds": time.perf_counter() - started}
            yield {key: engine.properties()[key] for key in ("kernels", "fallbacks")}
            cached = engine.status()["experts"]["cache_bytes"]
            yield {"cache_bytes": cached, "cached_share": cached / total}
            speeds: dict[str, float] = {}
            async for name, speed in _speeds(engine, load, _VARIED):
                speeds[name] = speed
                yield {"tokens_per_second": speeds}
                if name == decode_name(0):  # before long prompts count too
                    yield {"decode_hit_rate": engine.status()["experts"]["hit_rate"]}
    except SettingError as error:
        if not any(words in str(error) for words in ("does not fit", "of host memory")):
            raise
        yield {"skipped": str(error)}


async def _speeds(
    engine: Engine, load: Load, sampling: Json = _GREEDY
) -> AsyncGenerator[tuple[str, float], None]:
    async def prefill(tokens: int) -> float:
        return 1000 * tokens / (await _usage(engine, _new_prompt(engine, tokens), 1)).prompt_ms

    async def decode(prompt: list[int]) -> float:
        usage = await _usage(engine, prompt, 1 + load.reply, sampling)
        return 1000 * load.reply / usage.completion_ms

    async def median(measure: Callable[[], Awaitable[float]]) -> float:
        await measure()
        return statistics.median([await measure() for _ in range(load.repeats)])

    yield decode_name(0), await median(partial(decode, _new_prompt(engine, SHORT_PROMPT)))
    for tokens in load.prompt, load.depth:
        yield prefill_name(tokens), await median(partial(prefill, tokens))
    # The prompt stays the same, so the prefix cache spares all but its first prefill.
    yield decode_name(load.depth), await median(partial(decode, _new_prompt(engine, load.depth)))
    for count in load.streams:
        await _together(engine, count, SHORT_PROMPT, _WARM_UP_TOKENS)
        started = time.perf_counter()
        await _together(engine, count, SHORT_PROMPT, load.reply, sampling)
        yield streams_name(count), count * load.reply / (time.perf_counter() - started)


def _new_prompt(engine: Engine, tokens: int) -> list[int]:
    """A token for each word of natural text, so that tokens recur as they do in real prompts."""
    vocabulary = engine.properties()["vocabulary"]
    return [zlib.crc32(word.encode()) % vocabulary for word in natural_text(tokens).split()]


def _stream(
    engine: Engine, prompt: list[int], tokens: int, sampling: Json = _GREEDY
) -> AsyncGenerator[Chunk, None]:
    return engine.complete(prompt, max_tokens=tokens, ignore_eos=True, **sampling)


async def _usage(engine: Engine, prompt: list[int], tokens: int, sampling: Json = _GREEDY) -> Usage:
    chunks = _stream(engine, prompt, tokens, sampling)
    (usage,) = [chunk.usage async for chunk in chunks if chunk.usage]
    return usage


async def _together(
    engine: Engine, count: int, prompt: int, reply: int, sampling: Json = _GREEDY
) -> None:
    await asyncio.gather(
        *(_usage(engine, _new_prompt(engine, prompt), reply, sampling) for _ in range(count))
    )


def _least_token_seconds(engine: Engine, shape: str, bandwidths: Json) -> float:
    """How long it takes just to read the weights that one token needs."""
    model, shards = SHAPES[shape], engine.status()["shards"]
    unused = 1 - model.used / model.experts if model.experts else 0
    sizes = [shard["weight_bytes"] - unused * shard["expert_bytes"] for shard in shards]
    sizes[0] -= next(model.tensors()).nbytes  # the embedding: one row is read
    return sum(n / bandwidths[shard["device"]] for n, shard in zip(sizes, shards, strict=True))


async def _time_move(engine: Engine, boundaries: list[int], load: Load) -> Json:
    """Move a layer under a running reply. The stall is what its reader sees, captures included."""
    move: asyncio.Task[Json] | None = None
    stall, since_move = 0.0, 0
    while since_move < load.reply:  # a quick model may need several replies
        arrivals = []
        async with aclosing(
            _stream(engine, _new_prompt(engine, load.prompt), load.depth // 2)
        ) as chunks:
            async for _ in chunks:
                arrivals.append(time.perf_counter())
                move = move or asyncio.create_task(
                    engine.resize([boundaries[0] - 1, *boundaries[1:]])
                )
                since_move += move.done()
                if since_move == load.reply:
                    break
        stall = max([stall, *(later - earlier for earlier, later in pairwise(arrivals))])
    assert move
    try:
        moved = move.result()
    except ConflictError as error:
        return {"skipped": str(error)}
    await engine.resize(boundaries)
    figures = {key: moved[key] for key in ("moved_layers", "moved_bytes", "pause_ms", "total_ms")}
    return figures | {"longest_stall_ms": 1000 * stall}


async def _profiles(engine: Engine, load: Load) -> Figures:
    """Trace the GPU's kernels. A prompt of one token makes every step a decode step."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    has_gpu = any(shard["device"].startswith("cuda") for shard in engine.status()["shards"])
    kind = "CUDA" if has_gpu else "CPU"  # where it sees torch's operations, but no C kernel
    streams, by_kernel = min(_PROFILED_STREAMS, max(load.streams)), {}
    for name, count, prompt, steps in (
        (decode_name(0), 1, 1, _PROFILED_STEPS),
        (streams_name(streams), streams, 1, _PROFILED_STEPS),
        (prefill_name(load.prompt), 1, load.prompt, 1),
    ):
        await _together(engine, count, prompt, steps)
        with profile(activities=[getattr(ProfilerActivity, kind)]) as trace:
            await _together(engine, count, prompt, steps)
        by_kernel[name] = time_by_kernel(trace.events(), getattr(DeviceType, kind), steps)
        yield {"by_kernel": by_kernel}


def time_by_kernel(events: Sequence[Any], device_type: object, steps: int) -> list[Json]:
    """Each kernel's microseconds and launches in a step, the longest first."""
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in events:
        if event.device_type == device_type:
            microseconds[event.name] += event.time_range.elapsed_us()
            launches[event.name] += 1
    return [
        {"kernel": name, "microseconds": total / steps, "launches": launches[name] / steps}
        for name, total in microseconds.most_common()
    ]
