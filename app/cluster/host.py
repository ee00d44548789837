"""A node's side: the same shards as in the server's process, answering its calls."""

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

from ..core.devices import Device, Reading
from ..core.experts import StoreStatistics
from ..core.settings import Settings
from ..core.shard import Units
from ..core.speed import Timing
from ..core.state import Capacity
from ..core.step import Step
from ..kernels.dequantize import Floats
from ..models.model import record_model
from ..shards import hardware
from ..shards.experts.supply import Supply
from ..shards.experts.usage import Counts, Usage
from ..shards.lane import on_host
from ..shards.machine import Machine
from ..shards.worker import in_thread
from ..stores.experts.disk import DiskStore
from ..stores.experts.model import ExpertModel
from .copies import Original, Received

log = logging.getLogger("layershift")

_SHARED_CODE = ("cluster", "core", "decoding", "files", "kernels", "models", "shards")


class Started(NamedTuple):
    kernels: list[str]  # of each shard
    fallbacks: list[set[str]]
    wanted_parts: set[int]  # those that it has no copy of, numbered as in `Weight.part`


class Report(NamedTuple):
    """What is new since the last one."""

    readings: Sequence[Reading]
    warnings: list[str]
    experts: dict[int, Counts]  # by layer, as `Usage.counts` has them
    store: StoreStatistics


@cache
def code_digest() -> str:
    """Both sides must compute alike, and read each other's messages. Blocks."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for folder in _SHARED_CODE:
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.unread: deque[str] = deque(maxlen=32)

    def emit(self, record: logging.LogRecord) -> None:
        self.unread.append(self.format(record))


class Host:
    """Its methods are the calls."""

    def __init__(self) -> None:
        self._warnings, self._cleanup = _Warnings(), AsyncExitStack()
        log.addHandler(self._warnings)
        self._cleanup.callback(log.removeHandler, self._warnings)
        self._changing: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._usage, self._read = Usage(0, 0), StoreStatistics(0, 0)
        self._counted = self._usage.counts()
        self._counting: asyncio.Task[None] | None = None

    async def hello(self) -> str:
        return await in_thread(code_digest)

    async def ping(self, ballast: bytes) -> None:
        """It only times the link."""

    async def open(self, devices: Sequence[Device], settings: Settings) -> None:
        await in_thread(lambda: hardware.check_devices(devices))
        self._machine = Machine(devices, settings)

    async def free_memory(self) -> dict[str, int]:
        return await self._machine.free_memory()

    async def start(
        self,
        files: Sequence[Original],
        guesses: int,
        overrides: Mapping[str, object],
        capacity: Capacity,
    ) -> Started:
        """`files` are the model's, and then a DFlash draft's if there is one."""
        opened = [self._cleanup.enter_context(await in_thread(file.open)) for file in files]
        dflash = opened[1] if opened[1:] else None
        self._model = await in_thread(lambda: record_model(opened[0], guesses, dflash, overrides))
        # The server numbers the parts of its own files, which may be split differently.
        self._received: dict[int, Received] = {}
        first = 0
        for original, file in zip(files, opened, strict=True):
            parts = enumerate(file.parts, first)
            self._received |= {i: part for i, part in parts if isinstance(part, Received)}
            first += len(original.sizes)
        await self._machine.start(self._model, capacity, self._cleanup)
        shards = self._machine.shards
        kernels, fallbacks = [s.kernels for s in shards], [s.fallbacks for s in shards]
        return Started(kernels, fallbacks, set(self._received))

    async def use(self, slots: Mapping[int, int], heat: Counts) -> None:
        """Experts that are not resident come from the file, whatever the server's store is."""
        model, store = self._model, None
        if slots:
            store = DiskStore(ExpertModel(model.file, model.expert_tensors(slots)), {})
            self._cleanup.callback(store.close)
        self._usage = Usage(*heat.shape)
        if heat.any():
            self._usage.remember(heat)
        self._counted = self._usage.counts()
        await self._machine.use(Supply(model.graph.stacks, self._usage, slots, store, "disk"))

    async def receive(self, part: int, offset: int, data: bytes) -> None:
        await asyncio.to_thread(self._received[part].write, offset, data)

    async def change(self, shard: int, name: str, argument: object) -> Any:
        """`load`, `prepare`, `retain` or `measure`. One that the server has given up on still runs
        to its end, so they take turns."""
        async with self._changing[shard]:
            return await getattr(self._machine.shards[shard], name)(argument)

    async def run(
        self, shard: int, layers: range, step: Step, carry: Floats | None
    ) -> tuple[Any, Sequence[Timing]]:
        own = self._machine.shards[shard]
        return await on_host(await own.run(layers, step, carry)), own.take_timings()

    async def read_state(self, shard: int, wanted: Sequence[Units]) -> list[np.ndarray]:
        data = await self._machine.shards[shard].read_state(wanted)
        return [np.frombuffer(part, np.uint8) for part in data]

    async def write_state(
        self, shard: int, wanted: Sequence[Units], data: Sequence[np.ndarray]
    ) -> None:
        await self._machine.shards[shard].write_state(wanted, [part.data for part in data])

    async def close(self) -> None:
        """An actor needs none: its process ends."""
        await self._cleanup.aclose()

    async def report(self) -> Report:
        """It is also the sign of life, so it waits for no device."""
        if not self._counting or self._counting.done():
            self._counting = asyncio.create_task(self._machine.count_heat())
        counts, read = self._usage.counts(), self._machine.store_statistics
        new, self._counted = counts - self._counted, counts
        before, self._read = self._read, read
        warnings = self._warnings.unread
        return Report(
            self._machine.readings,
            [warnings.popleft() for _ in range(len(warnings))],
            {layer: row for layer, row in enumerate(new) if row.any()},
            StoreStatistics(read.reads - before.reads, read.bytes_read - before.bytes_read),
        )
