"""The worker on a node: it runs ordinary local shards, and answers the server's calls."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.batch import Batch
from ...core.concurrency import Tasks, run_blocking
from ...core.config import Settings
from ...core.devices import Device, DeviceReading
from ...core.kv_spec import Capacity
from ...core.protocols import DeviceTokens, StepTiming, StoreStatistics, Units
from ...kernels.dequantize import Floats
from ...models.loader import trace_model
from ...stores.experts.base import ExpertModel
from ...stores.experts.local import DiskStore
from ..backend import on_host
from ..devices import LocalMachine, require_usable
from ..expert_source import Counts, ExpertSource, ExpertUsage
from ..shard import LocalShard, count_heat
from .weights import ModelFileInfo, ReceivedPart

log = logging.getLogger("layershift")

_SHARED_CODE = ("core", "ir", "kernels", "model_io", "models", "sampling", "shards")


class Started(NamedTuple):
    kernels: list[str]  # of each shard
    wanted_parts: set[int]  # those that it has no copy of, numbered as in `Weight.part`


class ShardReport(NamedTuple):
    fallbacks: set[str]
    progress: int


class Report(NamedTuple):
    """What has happened on the node since its last report."""

    readings: Sequence[DeviceReading]
    warnings: list[str]
    experts: dict[int, Counts]  # by layer, as `ExpertUsage.counts` has them
    store: StoreStatistics
    shards: list[ShardReport]  # empty before `start`


class NodeWorker:
    """Owns a node's devices, model files and shards. Each public method is a remote call."""

    def __init__(self) -> None:
        self._warnings, self._cleanup = _WarningBuffer(), AsyncExitStack()
        log.addHandler(self._warnings)
        self._cleanup.callback(log.removeHandler, self._warnings)
        self._changing: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._shards: list[LocalShard] = []
        self._source = ExpertSource({}, ExpertUsage(0, 0))
        self._counted, self._read = self._source.usage.counts(), StoreStatistics(0, 0)
        self._tasks = Tasks()
        self._counting: asyncio.Task[None] | None = None
        self._sampled: asyncio.Task[DeviceTokens] | None = None  # by the latest batch to keep any

    async def hello(self) -> str:
        return await run_blocking(code_digest)

    async def ping(self, payload: bytes) -> None:
        """Do nothing. The server uses this call to time the link."""

    async def open(self, devices: Sequence[Device], settings: Settings) -> Sequence[Device]:
        devices = await run_blocking(require_usable, devices)
        self._machine = LocalMachine(devices, settings)
        self._cleanup.push_async_callback(self._machine.close)
        return devices

    async def free_memory(self) -> dict[str, int]:
        return await self._machine.free_memory()

    async def start(
        self,
        files: Sequence[ModelFileInfo],
        draft_tokens: int,
        has_draft: bool,
        overrides: Mapping[str, object],
        capacity: Capacity,
        slots: Mapping[int, int],
        heat: Counts,
    ) -> Started:
        """Start empty shards. `files` has the model's file first. A draft is in the last."""
        opened = [self._cleanup.enter_context(await run_blocking(file.open)) for file in files]
        draft = opened[-1] if has_draft else None
        model = await run_blocking(lambda: trace_model(opened[0], draft_tokens, draft, overrides))
        # The server numbers the parts of its own files, which may be split differently.
        self._received: dict[int, ReceivedPart] = {}
        first = 0
        for original, file in zip(files, opened, strict=True):
            parts = enumerate(file.parts, first)
            self._received |= {i: part for i, part in parts if isinstance(part, ReceivedPart)}
            first += len(original.sizes)
        # Offloaded experts come from the file, whatever the server's store is.
        usage, store = ExpertUsage(*heat.shape), None
        if slots:
            store = DiskStore(ExpertModel(model.file, model.expert_tensors(slots)), {})
            self._cleanup.callback(store.close)
        if heat.any():
            usage.remember(heat)
        self._source = source = ExpertSource(model.graph.stacks, usage, slots, store, "disk")
        self._counted = usage.counts()
        self._shards = await self._machine.create_shards(model, capacity, source, self._cleanup)
        return Started([shard.kernels for shard in self._shards], set(self._received))

    async def receive(self, part: int, offset: int, data: bytes) -> None:
        await run_blocking(self._received[part].write, offset, data)

    async def change(self, shard: int, name: str, *arguments: object) -> Any:
        """Call a method that changes or probes a shard, such as `load`. They hold a lock, since a
        call that the server has given up on still runs to its end."""
        async with self._changing[shard]:
            return await getattr(self._shards[shard], name)(*arguments)

    async def execute(
        self, shard: int, layers: range, batch: Batch, hidden: Floats | None
    ) -> tuple[Any, Sequence[StepTiming]]:
        own = self._shards[shard]
        if batch.keeps_tokens:
            self._sampled = self._tasks.spawn(_enqueue_after(self._sampled, own, layers, batch))
            return await (await self._sampled).read(), own.take_timings()
        return await on_host(await own.execute(layers, batch, hidden)), own.take_timings()

    async def read_state(self, shard: int, wanted: Sequence[Units]) -> list[np.ndarray]:
        data = await self._shards[shard].read_state(wanted)
        return [np.frombuffer(part, np.uint8) for part in data]

    async def write_state(
        self, shard: int, wanted: Sequence[Units], data: Sequence[np.ndarray]
    ) -> None:
        await self._shards[shard].write_state(wanted, [part.data for part in data])

    async def close(self) -> None:
        """Close the shards and files. An actor need not call this, since its process ends."""
        await self._cleanup.aclose()

    async def report(self) -> Report:
        """Report what is new. This is also the heartbeat, so it waits for no device."""
        if not self._counting or self._counting.done():
            self._counting = self._tasks.spawn(count_heat(self._shards))
        counts, read = self._source.usage.counts(), self._source.local_reads()
        new, self._counted = counts - self._counted, counts
        before, self._read = self._read, read
        warnings = self._warnings.unread
        return Report(
            self._machine.readings,
            [warnings.popleft() for _ in range(len(warnings))],
            {layer: row for layer, row in enumerate(new) if row.any()},
            StoreStatistics(read.reads - before.reads, read.bytes_read - before.bytes_read),
            [ShardReport(shard.fallbacks, shard.progress) for shard in self._shards],
        )


async def _enqueue_after(
    previous: asyncio.Task[DeviceTokens] | None, shard: LocalShard, layers: range, batch: Batch
) -> DeviceTokens:
    """Enqueue a batch on a GPU that has every layer. Its source step is the previous batch."""
    if previous and not previous.done():
        await asyncio.wait([previous])
    sampled = previous.result() if previous and batch.source_step is not None else None
    tokens: DeviceTokens = await shard.execute(layers, batch, sampled)
    return tokens


@cache
def code_digest() -> str:
    """Hash the code that both sides need to compute alike and read messages. It blocks."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for folder in _SHARED_CODE:
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


class _WarningBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.unread: deque[str] = deque(maxlen=32)

    def emit(self, record: logging.LogRecord) -> None:
        self.unread.append(self.format(record))
