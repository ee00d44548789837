"""Gathers what the balancer learns from: probes, step timings and the devices' readings."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from statistics import geometric_mean

from ..core.devices import Device, Reading
from ..core.errors import ConflictError, EngineError
from ..core.layout import Layout
from ..core.shard import Shard
from ..core.speed import Speed, Timing
from .budgets import Budgets
from .costs import Costs
from .estimates import Sample
from .pipeline import Pipeline

_PROBE_SECONDS = 60.0
_LEAST_PROBE = 4 << 20  # bytes; a smaller one would time only Python
_READING_SECONDS = 1.0  # a reading may still show our own steps for this long
_ALIKE = 2.0  # probes of the same hardware that are this close differ by noise


class Observer:
    def __init__(
        self, shards: Sequence[Shard], budgets: Budgets, readings: Callable[[], Sequence[Reading]]
    ) -> None:
        self.readings = readings
        self._shards, self._budgets = shards, budgets
        self._costs: Costs | None = None
        self._probing = asyncio.Lock()
        self._busy_at = [0.0] * len(shards)
        self._probed_at = [time.monotonic()] * len(shards)

    async def costs(self) -> Costs:
        """At each shard's probed speed, and over its link as that is now. The first call probes."""
        async with self._probing:
            if not self._costs:
                found = [await self._probe(index) for index in range(len(self._shards))]
                if not (known := [speed for speed in found if speed]):
                    raise ConflictError("No device has memory to spare for a probe. Free some.")
                slowest = min(known, key=lambda speed: speed.bytes_per_second)
                speeds = [speed or slowest for speed in found]
                pairs = zip(self._budgets.devices, self.readings(), strict=True)
                kinds = [(d.kind, len(d.numbers), reading.name) for d, reading in pairs]
                work = self._budgets.footprint.work
                self._costs = Costs(work, _even_out(speeds, kinds), [1.0] * len(speeds))
        links = {index: shard.link for index, shard in enumerate(self._shards) if shard.link}
        return replace(self._costs, links=links, carry_bytes=self._budgets.footprint.carry_bytes)

    def samples(self, pipeline: Pipeline) -> list[Sample]:
        """Since the last call."""
        now, devices, costs = time.monotonic(), self._budgets.devices, self._costs
        timings = [shard.take_timings() for shard in self._shards]
        for index, layers in enumerate(pipeline.layout.ranges):
            if timings[index] or (layers and pipeline.load()):
                self._busy_at[index] = now
        busy = [
            d for d, at in zip(devices, self._busy_at, strict=True) if now < at + _READING_SECONDS
        ]
        samples = []
        for index, reading in enumerate(self.readings()):
            seconds = own = predicted = 0.0
            if costs:
                for timing in _some(timings[index]):
                    seconds, own = seconds + timing.seconds, own + max(timing.own_seconds, 1e-9)
                    predicted += costs.stage_seconds(index, timing.layers, timing.load)
            is_idle = not any(_overlap(devices[index], other) for other in busy)
            rivals = reading.utilization if is_idle else None
            samples.append(Sample(seconds, own, predicted, rivals, reading.throttled or ()))
        return samples

    async def probe_an_empty_shard(
        self, layout: Layout, budgets: Budgets
    ) -> tuple[int, float] | None:
        """Now and then: a shard, and how much slower it is than when first probed."""
        now, first = time.monotonic(), (costs := await self.costs()).speeds
        for index, layers in enumerate(layout.ranges):
            if layers:
                self._probed_at[index] = now
            elif now > self._probed_at[index] + _PROBE_SECONDS:
                self._probed_at[index] = self._busy_at[index] = now
                has_room = budgets.of_shard(index) >= self._budgets.of_shard(index) / 2
                if has_room and (speed := await self._probe(index)):
                    slowdown = first[index].products_per_second / speed.products_per_second
                    if slowdown < 1 / _ALIKE:  # it was the first probe that was disturbed
                        self._costs = replace(
                            costs, speeds=[*first[:index], speed, *first[index + 1 :]]
                        )
                    return index, slowdown
        return None

    async def _probe(self, index: int) -> Speed | None:
        """None for a device that is full or taken."""
        # A model that fits a processor's cache runs from there, and so should its probe.
        footprint = self._budgets.footprint
        model_bytes = max(_LEAST_PROBE, footprint.weight_bytes(range(footprint.layers)))
        room = self._budgets.of_shard(index) // 4
        if self._budgets.devices[index].kind == "cpu":
            room = max(room, _LEAST_PROBE)  # whatever its budget, the host has that much
        with suppress(MemoryError, EngineError):
            return await self._shards[index].measure(min(model_bytes, room))
        return None


def _some(timings: Sequence[Timing]) -> Sequence[Timing]:
    """A fast model makes hundreds a second, and a few tell as much."""
    return timings[:: len(timings) // 16 + 1]


def _overlap(a: Device, b: Device) -> bool:
    is_anywhere = not (a.numbers and b.numbers)
    return a.memory == b.memory and (is_anywhere or not set(a.numbers).isdisjoint(b.numbers))


def _even_out(speeds: list[Speed], kinds: Sequence[object]) -> list[Speed]:
    """Give alike devices their common speed, so that noise does not split them unevenly."""
    evened = []
    for speed, kind in zip(speeds, kinds, strict=True):
        same = [other for other, its in zip(speeds, kinds, strict=True) if its == kind]
        alike = (
            astuple(s)
            for s in same
            if 1 / _ALIKE < s.products_per_second / speed.products_per_second < _ALIKE
        )
        evened.append(
            Speed(*(geometric_mean(max(x, 1e-12) for x in xs) for xs in zip(*alike, strict=True)))
        )
    return evened
