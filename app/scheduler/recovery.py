"""Serving on when a node is lost, and using it again when it returns."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from ..core.errors import LayershiftError, ShardLostError
from ..core.layout import Layout
from .filling import fill
from .layouts import Layouts
from .moves import UnderWay
from .pipeline import Pipeline
from .transfers import Transfers

log = logging.getLogger("layershift")

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 15  # after layers could not be loaded or moved
_FLAPPING_SECONDS, _LONGEST_WAIT = 600, 120


class Recovery:
    def __init__(
        self, pipeline: Pipeline, layouts: Layouts, transfers: Transfers, timeout: float
    ) -> None:
        self._pipeline, self._layouts, self._transfers = pipeline, layouts, transfers
        self._timeout = timeout
        self._losses: list[list[float]] = [[] for _ in pipeline.shards]  # when, lately
        self._returned: frozenset[int] = frozenset()  # shards whose layers have yet to come back
        self._retry_at = 0.0

    async def watch(self) -> None:
        """Runs until cancelled."""
        pipeline, layouts = self._pipeline, self._layouts
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            is_due = (pipeline.outage or self._returned) and time.monotonic() > self._retry_at
            is_new = pipeline.is_interrupted and not pipeline.outage
            if is_due or is_new or self._lost() != layouts.budgets.lost:
                async with layouts.turn:
                    await self._adapt()
            # Only now, as a shard that comes back empty must not be taken for one with layers.
            for index in layouts.budgets.lost:
                if pipeline.outage or self._has_waited(index):
                    pipeline.shards[index].seek()

    async def _adapt(self) -> None:
        pipeline, layouts, lost = self._pipeline, self._layouts, self._lost()
        before, layouts.budgets = layouts.budgets.lost, replace(layouts.budgets, lost=lost)
        for index in lost - before:
            self._losses[index].append(time.monotonic())
        self._returned = (self._returned | before) - lost
        reason = f"{self._names(lost)} cannot be reached"
        if self._returned and lost <= before:
            reason = f"{self._names(self._returned)} can be reached again"
        if pipeline.is_interrupted or any(pipeline.layout.ranges[index] for index in lost):
            await self._start_over(reason)
        elif self._returned:
            await self._move_back(reason)

    async def _move_back(self, reason: str) -> None:
        try:
            await self._layouts.suit(self._layouts.budgets, reason)
            self._returned = frozenset()
        except LayershiftError as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            log.warning("%s, but its layers are not back yet: %s", reason, error)

    async def _start_over(self, reason: str) -> None:
        """State is of use only if every layer has it, so what the other shards hold goes too."""
        pipeline, layouts = self._pipeline, self._layouts
        pipeline.is_interrupted = True
        await pipeline.settled()
        await self._transfers.tasks.wait()
        pipeline.scheduler.restart()
        if not (target := await layouts.nearest(layouts.budgets)):
            needs = layouts.budgets.describe(pipeline.scheduler.capacity)
            why = f"The model does not fit on the other devices: {needs}."
            return self._give_up(why if needs else "No other device is left.", 1)
        try:
            await self._load(target)
            await layouts.resume(target, reason)
        except ShardLostError:
            return None  # the next look finds another one lost
        except Exception as error:
            silence = f"a shard did not answer within {self._timeout:g} s"
            cause = silence if isinstance(error, TimeoutError) else str(error).rstrip(".")
            return self._give_up(f"The layers could not be placed again: {cause}.", _RETRY_SECONDS)
        self._returned = frozenset()
        return log.warning("%s. Serving on the layout %s.", reason, list(target.boundaries))

    async def _load(self, target: Layout) -> None:
        shards, before = self._pipeline.shards, self._pipeline.layout
        progress = UnderWay(target.boundaries, before.moved_layers(target))

        def on_loaded(shard: int, layer: int) -> None:
            progress.loaded_layers += layer not in before.ranges[shard]

        self._layouts.under_way = progress
        try:
            async with asyncio.timeout(self._timeout):  # first, since shards may share a memory
                await asyncio.gather(*(s.retain(target.ranges[i]) for i, s in enumerate(shards)))
            await fill(shards, target, on_loaded, self._timeout)
        finally:
            self._layouts.under_way = None

    def _give_up(self, why: str, seconds: float) -> None:
        self._retry_at = time.monotonic() + seconds
        problems = dict.fromkeys(shard.problem for shard in self._pipeline.shards if shard.problem)
        remedy = "Serving resumes when the node is back." if problems else "It is tried again."
        if (outage := " ".join([*problems, why, remedy])) != self._pipeline.outage:
            log.error("%s", outage)
        self._pipeline.give_up(outage)

    def _has_waited(self, shard: int) -> bool:
        """A loss may cost every conversation its state, so a node that keeps failing must wait."""
        now = time.monotonic()
        recent = self._losses[shard] = [
            t for t in self._losses[shard] if t > now - _FLAPPING_SECONDS
        ]
        return len(recent) < 2 or now > recent[-1] + min(_LONGEST_WAIT, 3 ** (len(recent) - 1))

    def _lost(self) -> frozenset[int]:
        return frozenset(i for i, shard in enumerate(self._pipeline.shards) if shard.problem)

    def _names(self, shards: Iterable[int]) -> str:
        devices = self._layouts.budgets.devices
        return " and ".join(dict.fromkeys(str(devices[index]) for index in sorted(shards)))
