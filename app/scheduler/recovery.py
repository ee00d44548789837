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
_RETRY_SECONDS = 15  # after layers that fit could not be loaded
_FLAPPING_SECONDS, _LONGEST_WAIT = 600, 120


class Recovery:
    def __init__(
        self, pipeline: Pipeline, layouts: Layouts, transfers: Transfers, timeout: float
    ) -> None:
        self._pipeline, self._layouts, self._transfers = pipeline, layouts, transfers
        self._timeout = timeout
        self._interruptions: list[float] = []  # when, lately
        self._retry_at = 0.0

    async def watch(self) -> None:
        """Runs until cancelled."""
        pipeline, layouts = self._pipeline, self._layouts
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            is_due = pipeline.is_interrupted and time.monotonic() > self._retry_at
            if is_due or self._lost() != layouts.budgets.lost:
                async with layouts.turn:
                    await self._adapt()
            # Only now, as a shard that comes back empty must not be taken for one with layers.
            if pipeline.outage or self._has_waited():
                for index in layouts.budgets.lost:
                    pipeline.shards[index].seek()

    async def _adapt(self) -> None:
        pipeline, layouts, lost = self._pipeline, self._layouts, self._lost()
        returned, layouts.budgets = layouts.budgets.lost - lost, replace(layouts.budgets, lost=lost)
        reason = f"{self._names(lost)} cannot be reached"
        if returned:
            reason = f"{self._names(returned)} can be reached again"
        if pipeline.is_interrupted or any(pipeline.layout.ranges[index] for index in lost):
            await self._start_over(reason)
        elif returned:
            try:
                await layouts.suit(layouts.budgets, reason)
            except LayershiftError as error:
                log.warning("%s, but no layers went there: %s", reason, error)

    async def _start_over(self, reason: str) -> None:
        """State is of use only if every layer has it, so what the other shards hold goes too."""
        pipeline, layouts = self._pipeline, self._layouts
        pipeline.is_interrupted = True
        await pipeline.settled()
        await self._transfers.tasks.wait()
        pipeline.scheduler.restart()
        if not (target := await layouts.nearest(layouts.budgets)):
            needs = layouts.budgets.describe(pipeline.scheduler.capacity)
            return self._give_up(f"The model does not fit on the other devices: {needs}.", 1)
        try:
            await self._load(target)
            await layouts.resume(target, reason)
        except ShardLostError:
            return None  # the next look finds another one lost
        except Exception as error:
            cause = str(error).rstrip(".") or repr(error)
            return self._give_up(f"The layers could not be placed again: {cause}.", _RETRY_SECONDS)
        self._interruptions.append(time.monotonic())
        self._retry_at = 0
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
        remedy = "Serving resumes when the node is back." if problems else "Free some memory."
        if (outage := " ".join([*problems, why, remedy])) != self._pipeline.outage:
            log.error("%s", outage)
        self._pipeline.give_up(outage)

    def _has_waited(self) -> bool:
        """Each loss costs every conversation its state, so a node that keeps failing must wait."""
        now = time.monotonic()
        recent = self._interruptions = [
            t for t in self._interruptions if t > now - _FLAPPING_SECONDS
        ]
        return len(recent) < 2 or now > recent[-1] + min(_LONGEST_WAIT, 3 ** (len(recent) - 1))

    def _lost(self) -> frozenset[int]:
        return frozenset(i for i, shard in enumerate(self._pipeline.shards) if shard.problem)

    def _names(self, shards: Iterable[int]) -> str:
        devices = self._layouts.budgets.devices
        return " and ".join(dict.fromkeys(str(devices[index]) for index in sorted(shards)))
