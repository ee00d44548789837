"""The layer move: load the layers, copy their KV while serving, and switch between two batches."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...core.concurrency import Tasks
from ...core.errors import EngineError, ShardLostError
from ...core.kv_spec import Capacity, KVPool
from ...core.layout import Layout
from ...core.protocols import Shard
from ...core.request import Json
from ..loop import EngineLoop

log = logging.getLogger("layershift")

T = TypeVar("T")

_MAX_PAUSE_BYTES = 1 << 20  # of dirty KV that may be left to copy while batches are paused
_PRECOPY_ROUNDS = 4
_POLL_SECONDS = 0.1


@dataclass
class MoveResult:
    layers: int = 0
    nbytes: int = 0
    pause_seconds: float = 0.0  # the longest, if it took several moves
    seconds: float = 0.0

    def status(self) -> Json:
        return {
            "moved_layers": self.layers,
            "moved_bytes": self.nbytes,
            "pause_ms": 1000 * self.pause_seconds,
            "total_ms": 1000 * self.seconds,
        }


@dataclass
class MoveProgress:
    """How far a resize has come. It may take several moves."""

    boundaries: tuple[int, ...]
    layers: int  # to load
    loaded_layers: int = 0
    copied_bytes: int = 0  # of KV
    is_copying: bool = False


class Migration:
    """One move. Until it commits, the old layout serves on, untouched.

    It works like a virtual machine's live migration: copy all KV, then the pages that batches
    dirtied meanwhile, and pause only for the last few.
    """

    def __init__(
        self, loop: EngineLoop, target: Layout, timeout: float, progress: MoveProgress
    ) -> None:
        self._loop, self._target, self._timeout, self._progress = loop, target, timeout, progress
        self._executor = executor = loop.executor
        self._shards, footprint = executor.shards, executor.footprint
        self._old, self._new = executor.layout.ranges, target.ranges
        self._changed = [i for i, old in enumerate(self._old) if old != self._new[i]]
        ranges = zip(self._shards, self._old, self._new, strict=True)
        self._calls = ShardTimeout([shard for shard, old, new in ranges if old or new], timeout)
        self._result = MoveResult(layers=executor.layout.moved_layers(target))
        # The states to copy, by the shard that has them and the shard that needs them.
        self._routes: dict[tuple[int, int], list[int]] = {}
        held = [set(footprint.states_in(layers)) for layers in self._old]
        for shard in self._changed:
            for state in sorted(set(footprint.states_in(self._new[shard])) - held[shard]):
                source = next(i for i, states in enumerate(held) if state in states)
                self._routes.setdefault((source, shard), []).append(state)

    async def run(self) -> MoveResult:
        try:
            self._progress.is_copying = False
            for index in self._changed:
                await self._load(index)
            # Every shard of the new layout must answer, even one whose layers do not change.
            for shard, layers in zip(self._shards, self._new, strict=True):
                if layers:
                    await self._calls.prepare(shard, layers)
            self._progress.is_copying = True
            await self._copy_and_commit()
        except TimeoutError as error:
            raise self._failure(f"a shard did not answer within {self._timeout:g} s") from error
        except Exception as error:
            raise self._failure(str(error).rstrip(".") or repr(error)) from error
        finally:
            await asyncio.gather(*map(self._release, self._changed))
        return self._result

    async def _load(self, index: int) -> None:
        old, new = self._old[index], self._new[index]
        if not old:  # an empty shard takes no part in the pool's resizes
            await self._calls.call(self._shards[index].resize_kv(self._loop.scheduler.capacity, {}))
        for layer in new:
            if layer not in old:
                await self._calls.load(self._shards[index], layer)
                self._progress.loaded_layers += 1
        for users, size in self._executor.footprint.weights:
            if users.isdisjoint(old) and not users.isdisjoint(new):
                self._result.nbytes += size

    async def _copy_and_commit(self) -> None:
        pools = self._loop.scheduler.blocks.pools
        dirty = {pool: set(allocator.refcounts) for pool, allocator in pools.items()}
        with self._executor.tracking_writes(dirty):
            for _ in range(_PRECOPY_ROUNDS):
                if await self._copy(dirty) <= _MAX_PAUSE_BYTES:
                    break
            async with self._loop.switch_layout(self._target, self._timeout):
                paused = time.perf_counter()
                await self._copy(dirty)
            self._result.pause_seconds = time.perf_counter() - paused

    async def _copy(self, dirty: dict[KVPool, set[int]]) -> int:
        """Copy the dirty pages, mark them clean, and return their size."""
        pages, copied = {pool: sorted(own) for pool, own in dirty.items()}, 0
        for own in dirty.values():
            own.clear()
        for (source, target), states in self._routes.items():
            for piece in self._executor.pieces(states, pages):
                data = await self._calls.call(self._shards[source].read_state(piece))
                await self._calls.call(self._shards[target].write_state(piece, data))
                copied += (nbytes := sum(part.nbytes for part in data))
                self._progress.copied_bytes += nbytes
        self._result.nbytes += copied
        return copied

    async def _release(self, index: int) -> None:
        """Free whichever copy of the layers the serving layout does not use."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._shards[index].retain(self._executor.layout.ranges[index])
        except Exception as error:
            log.warning("Shard %d keeps spare layers until its next move: %r", index, error)

    def _failure(self, cause: str) -> EngineError:
        boundaries = list(self._executor.layout.boundaries)
        return EngineError(f"The resize failed: {cause}. The layout {boundaries} serves on.")


@dataclass(frozen=True)
class ShardTimeout:
    """Awaits calls to shards. A call fails on a timeout, or once any `needed` shard is lost."""

    needed: Sequence[Shard]
    seconds: float | None  # for one call

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        async with asyncio.timeout(self.seconds):
            return await self._unless_lost(work)

    async def load(self, shard: Shard, layer: int) -> None:
        await self._unless_lost(shard.receive(layer))  # no timeout: the link may only be slow
        await self.call(shard.load(layer))

    async def prepare(self, shard: Shard, layers: range) -> None:
        """Prepare layers. The timeout starts again for as long as the shard makes progress."""
        async with Tasks() as tasks:
            task, seen = tasks.spawn(self._unless_lost(shard.prepare(layers))), shard.progress
            while not (await asyncio.wait([task], timeout=self.seconds))[0]:
                if seen == (seen := shard.progress):
                    raise TimeoutError
            task.result()

    async def _unless_lost(self, work: Coroutine[Any, Any, T]) -> T:
        if not any(shard.link for shard in self.needed):
            return await work
        async with Tasks() as tasks:
            task = tasks.spawn(work)
            while not (problem := next((s.problem for s in self.needed if s.problem), None)):
                if (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                    return task.result()
            raise ShardLostError(problem)


async def load_layers(
    shards: Sequence[Shard],
    layout: Layout,
    capacity: Capacity,
    on_loaded: Callable[[int, int], None] = lambda shard, layer: None,
    timeout: float | None = None,
) -> None:
    """Load a layout onto idle shards, all at once, with KV buffers whose contents are undefined.

    A failure is raised when all have ended.
    """
    used = {index: layers for index, layers in enumerate(layout.ranges) if layers}
    calls = ShardTimeout([shards[index] for index in used], timeout)

    async def load_shard(index: int) -> None:
        await calls.call(shards[index].resize_kv(capacity, {}))
        for layer in used[index]:
            await calls.load(shards[index], layer)
            on_loaded(index, layer)
        await calls.prepare(shards[index], used[index])

    for failure in await asyncio.gather(*map(load_shard, used), return_exceptions=True):
        if failure:
            raise failure
