"""Moving boundaries while serving: prepare, copy, commit between two steps, release."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass

from ..core.errors import EngineError
from ..core.layout import Footprint, Layout
from .copier import pieces
from .filling import Patience
from .pipeline import Pipeline

log = logging.getLogger("layershift")

_SMALL_ENOUGH = 1 << 20  # to leave for the pause
_CATCH_UP_ROUNDS = 4


@dataclass
class Moved:
    layers: int = 0
    nbytes: int = 0
    pause_seconds: float = 0.0  # the longest, if it took several moves
    seconds: float = 0.0


@dataclass
class UnderWay:
    """How far a resize has come. It may take several moves."""

    boundaries: tuple[int, ...]
    layers: int  # to load
    loaded_layers: int = 0
    copied_bytes: int = 0  # of state
    is_copying: bool = False


class Move:
    """One change of layout. Until it commits, the old layout serves on, untouched."""

    def __init__(
        self,
        pipeline: Pipeline,
        footprint: Footprint,
        target: Layout,
        timeout: float,
        progress: UnderWay,
    ) -> None:
        self._pipeline, self._footprint, self._progress = pipeline, footprint, progress
        self._target, self._timeout = target, timeout
        self._capacity = pipeline.scheduler.capacity
        self._old, self._new = pipeline.layout.ranges, target.ranges
        self._changed = [i for i, old in enumerate(self._old) if old != self._new[i]]
        ranges = zip(pipeline.shards, self._old, self._new, strict=True)
        self._patience = Patience([shard for shard, old, new in ranges if old or new], timeout)
        self._moved = Moved(layers=pipeline.layout.moved_layers(target))
        # The states that each shard lacks, by the shard that has them and the one that needs them.
        self._routes: dict[tuple[int, int], list[int]] = {}
        held = [set(footprint.states_in(layers)) for layers in self._old]
        for shard in self._changed:
            for state in sorted(set(footprint.states_in(self._new[shard])) - held[shard]):
                source = next(i for i, states in enumerate(held) if state in states)
                self._routes.setdefault((source, shard), []).append(state)

    async def run(self) -> Moved:
        try:
            self._progress.is_copying = False
            for shard in self._changed:
                await self._load(shard)
            # Each shard of the new chain must answer, also one whose layers stay as they are.
            for index, layers in enumerate(self._new):
                if layers:
                    await self._patience.call(self._pipeline.shards[index].prepare(layers))
            self._progress.is_copying = True
            await self._copy_and_commit()
        except TimeoutError as error:
            raise self._failure(f"a shard did not answer within {self._timeout:g} s") from error
        except Exception as error:
            raise self._failure(str(error).rstrip(".") or repr(error)) from error
        finally:
            await asyncio.gather(*map(self._release, self._changed))
        return self._moved

    async def _load(self, index: int) -> None:
        shard, old, new = self._pipeline.shards[index], self._old[index], self._new[index]
        for layer in new:
            if layer not in old:
                await self._patience.load(shard, layer)
                self._progress.loaded_layers += 1
        blocks = ((size, users) for users, size in self._footprint.weights if users.isdisjoint(old))
        self._moved.nbytes += sum(size for size, users in blocks if not users.isdisjoint(new))

    async def _copy_and_commit(self) -> None:
        """Copy everything, then what changed meanwhile, until little is left for the pause."""
        pipeline = self._pipeline
        pipeline.written = {p: pages.in_use() for p, pages in pipeline.scheduler.ledger.items()}
        try:
            for _ in range(_CATCH_UP_ROUNDS):
                if await self._copy_changes() <= _SMALL_ENOUGH:
                    break
            async with pipeline.copying, pipeline.drained(self._timeout):
                paused = time.perf_counter()
                await self._copy_changes()
                pipeline.layout = self._target
            self._moved.pause_seconds = time.perf_counter() - paused
        finally:
            pipeline.written = {}

    async def _copy_changes(self) -> int:
        pipeline, cache_type = self._pipeline, self._capacity.cache_type
        changes = {pool: sorted(pages) for pool, pages in pipeline.written.items()}
        pipeline.written = {pool: set() for pool in changes}
        copied = 0
        for (source, target), states in self._routes.items():
            for piece in pieces(self._footprint, cache_type, states, changes):
                data = await self._patience.call(pipeline.shards[source].read_state(piece))
                await self._patience.call(pipeline.shards[target].write_state(piece, data))
                copied += (nbytes := sum(part.nbytes for part in data))
                self._progress.copied_bytes += nbytes
        self._moved.nbytes += copied
        return copied

    async def _release(self, index: int) -> None:
        """Drop whichever copy the serving layout does not use."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._pipeline.shards[index].retain(self._pipeline.layout.ranges[index])
        except Exception as error:
            log.warning("Shard %d keeps spare layers until its next move: %r", index, error)

    def _failure(self, cause: str) -> EngineError:
        boundaries = list(self._pipeline.layout.boundaries)
        return EngineError(f"The resize failed: {cause}. The layout {boundaries} serves on.")
