"""Moving boundaries while serving: prepare, copy, commit between two steps, release."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ..core.errors import EngineError
from ..core.layout import Footprint, Layout
from ..core.shard import Units
from ..core.state import PAGE_ROWS, Pool, Rows
from ..core.step import Step
from .pipeline import Pipeline

T = TypeVar("T")
Changes = dict[Pool | None, set[int]]  # pages by their pool, and slots under None

log = logging.getLogger("layershift")

_PIECE_BYTES = 8 << 20  # of state on its way at a time
_SMALL_ENOUGH = 1 << 20  # to leave for the pause
_CATCH_UP_ROUNDS = 4


@dataclass
class Moved:
    layers: int = 0
    nbytes: int = 0
    pause_seconds: float = 0.0  # the longest, if it took several moves
    seconds: float = 0.0


class Move:
    """One change of layout. Until it commits, the old layout serves on, untouched."""

    def __init__(
        self, pipeline: Pipeline, footprint: Footprint, target: Layout, timeout: float
    ) -> None:
        self._pipeline, self._footprint = pipeline, footprint
        self._target, self._timeout = target, timeout
        self._capacity = pipeline.scheduler.capacity
        self._old, self._new = pipeline.layout.ranges, target.ranges
        self._changed = [i for i, old in enumerate(self._old) if old != self._new[i]]
        self._moved = Moved(layers=pipeline.layout.moved_layers(target))
        self._changes: Changes = {}
        # The states that each shard lacks, by the shard that has them and the one that needs them.
        self._routes: dict[tuple[int, int], list[int]] = {}
        held = [set(footprint.states_in(layers)) for layers in self._old]
        for shard in self._changed:
            for state in sorted(set(footprint.states_in(self._new[shard])) - held[shard]):
                source = next(i for i, states in enumerate(held) if state in states)
                self._routes.setdefault((source, shard), []).append(state)

    async def run(self) -> Moved:
        try:
            for shard in self._changed:
                await self._prepare(shard)
            await self._copy_and_commit()
        except TimeoutError as error:
            raise self._failure(f"a shard did not answer within {self._timeout:g} s") from error
        except Exception as error:
            raise self._failure(str(error).rstrip(".") or repr(error)) from error
        finally:
            await asyncio.gather(*map(self._release, self._changed))
        return self._moved

    async def _prepare(self, index: int) -> None:
        shard, old, new = self._pipeline.shards[index], self._old[index], self._new[index]
        for layer in new:
            if layer not in old:
                await self._in_time(shard.load(layer))
        if new:
            await self._in_time(shard.prepare(new))
        blocks = ((size, users) for users, size in self._footprint.weights if users.isdisjoint(old))
        self._moved.nbytes += sum(size for size, users in blocks if not users.isdisjoint(new))

    async def _copy_and_commit(self) -> None:
        """Copy everything, then what changed meanwhile, until little is left for the pause."""
        pipeline, scheduler = self._pipeline, self._pipeline.scheduler
        self._changes = {
            p: pages.in_use()
            for p, pages in zip(self._capacity.pools, scheduler.pages, strict=True)
        }
        self._changes[None] = {s.slot for s in scheduler.running.values() if s.slot is not None}
        pipeline.watchers.append(self._note_writes)
        try:
            for _ in range(_CATCH_UP_ROUNDS):
                if await self._copy_changes() <= _SMALL_ENOUGH:
                    break
            async with pipeline.drained(self._timeout):
                paused = time.perf_counter()
                await self._copy_changes()
                pipeline.layout = self._target
            self._moved.pause_seconds = time.perf_counter() - paused
        finally:
            pipeline.watchers.remove(self._note_writes)

    def _note_writes(self, step: Step) -> None:
        """Called once a step has ended, so a copy that raced with it is always made again."""
        for span in step.spans:
            self._changes.setdefault(None, set()).add(span.slot)
            for pool, table in zip(self._capacity.pools, span.tables, strict=True):
                written = table[span.start // pool.stride // PAGE_ROWS : pool.pages(span.end)]
                self._changes.setdefault(pool, set()).update(written)

    async def _copy_changes(self) -> int:
        changes, self._changes = self._changes, {}
        shards, copied = self._pipeline.shards, 0
        for (source, target), states in self._routes.items():
            for piece in self._pieces(states, changes):
                data = await self._in_time(shards[source].read_state(piece))
                await self._in_time(shards[target].write_state(piece, data))
                copied += sum(part.nbytes for part in data)
        self._moved.nbytes += copied
        return copied

    def _pieces(self, states: list[int], changes: Changes) -> Iterator[list[Units]]:
        piece: list[Units] = []
        size = 0
        for index in states:
            _, state = self._footprint.states[index]
            units = sorted(changes.get(state.pool if isinstance(state, Rows) else None, ()))
            unit_bytes = state.unit_bytes(self._capacity.cache_type)
            at_once = max(1, _PIECE_BYTES // unit_bytes)
            for start in range(0, len(units), at_once):
                piece.append((index, units[start : start + at_once]))
                size += len(piece[-1][1]) * unit_bytes
                if size >= _PIECE_BYTES:
                    yield piece
                    piece, size = [], 0
        if piece:
            yield piece

    async def _release(self, index: int) -> None:
        """Drop whichever copy the serving layout does not use."""
        try:
            await self._in_time(
                self._pipeline.shards[index].retain(self._pipeline.layout.ranges[index])
            )
        except Exception as error:
            log.warning("Shard %d keeps spare layers until its next move: %r", index, error)

    async def _in_time(self, call: Awaitable[T]) -> T:
        async with asyncio.timeout(self._timeout):
            return await call

    def _failure(self, cause: str) -> EngineError:
        boundaries = list(self._pipeline.layout.boundaries)
        return EngineError(f"The resize failed: {cause}. The layout {boundaries} serves on.")
