"""How slow each shard is now, against its probed speed: one figure, from timings and readings.

Gathers what the balancer learns from: probes, step timings and the devices' readings.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from statistics import geometric_mean

from ...core.devices import Device, DeviceReading, DeviceSpeed
from ...core.errors import ConflictError, EngineError
from ...core.layout import Layout
from ...core.protocols import Shard, StepTiming
from .budget import Budgets
from .cost_model import CostModel

_MEMORY_SAMPLES = 240  # of a shard's usual pace, so that noise moves nothing
_PROBE_SAMPLES = 12  # what the probe counts for, so that one short request decides nothing
_SETTLING_SAMPLES = 6
_QUICK, _CALM = 0.4, 0.2  # smoothing: for crowding, which is exact, and for pace, which is noisy
_ALONE = 0.01  # and for a shard's own past
_JUMP, _THROTTLED_JUMP = 1.5, 1.1  # a slowdown this large is believed at once
_QUIET = 0.15  # utilization below this is nobody
_PROBE_SECONDS = 60.0
_LEAST_PROBE = 4 << 20  # bytes; a smaller one would time only Python
_READING_SECONDS = 1.0  # a reading may still show our own steps for this long
_ALIKE = 2.0  # probes of the same hardware that are this close differ by noise


@dataclass(frozen=True)
class ShardSample:
    """What one shard showed since the last look. Times are sums over its steps."""

    seconds: float = 0
    own_seconds: float = 0
    predicted: float = 0  # at its probed speed
    rivals: float | None = None  # other programs' utilization, known only while it is idle
    throttled: tuple[str, ...] = ()


@dataclass(eq=False)
class ShardEstimate:
    usual: float = 1.0  # slow to change: the cost model's error for this device
    excess: float = 1.0  # a sudden slowdown in its timings: throttling, or a rival on a GPU
    crowding: float = 1.0  # wall time over our time on its cores
    rivals: float = 0.0
    throttled: tuple[str, ...] = ()
    pace: float | None = None  # own over predicted seconds lately, under the present layout
    samples: int = 0
    recent_samples: int = 0  # under the present layout

    def ran(self, pace: float, crowding: float) -> None:
        self.samples += 1
        self.recent_samples = self.recent_samples + 1 if self.pace else 1
        self.pace = _toward(self.pace or pace, pace, max(_CALM, 1 / self.recent_samples))
        self.crowding = _toward(max(self.crowding, self.expected_crowding), crowding)
        self.rivals = 0

    def idled(self, rivals: float) -> None:
        was_crowded = self.rivals > 2 * _QUIET
        self.rivals = _toward(self.rivals, rivals * (rivals > _QUIET))
        self.crowding = _toward(self.crowding, 1)
        if was_crowded and self.rivals <= 2 * _QUIET:
            self.excess = 1.0  # the rival that its timings showed has left

    @property
    def slowness(self) -> float:
        return self.usual * max(self.excess * self.crowding, self.expected_crowding)

    @property
    def expected_crowding(self) -> float:
        """A rival that has a device to itself while we idle leaves us half of it once we run."""
        return 1 / (1 - self.rivals / 2)

    def cause(self) -> str | None:
        if self.excess > 1 and self.throttled:
            return f"is throttled ({', '.join(self.throttled)})"
        if self.crowding > 1.2 or self.rivals > 0.3:
            return "is shared with another program"
        return f"has become {self.excess:.1f} times slower" if self.excess > 1 else None


class SlowdownEstimator:
    """Shards are judged against each other, so an error common to all of them moves nothing."""

    def __init__(self, shards: int) -> None:
        self.shards = [ShardEstimate() for _ in range(shards)]
        self._scale = 1.0
        self._steady_samples = 0

    def slowness(self) -> list[float]:
        return [self._scale * shard.slowness for shard in self.shards]

    def measured(self) -> list[float | None]:
        """Wall over predicted seconds, just as the steps showed it."""
        return [shard.pace and shard.pace * shard.crowding for shard in self.shards]

    def forget_paces(self) -> None:
        """They belong to a layout."""
        self._steady_samples = 0
        for shard in self.shards:
            shard.pace = None

    def probed(self, shard: int, slowdown: float) -> None:
        """An empty shard gives no timings; this is its probe's time over its first one's."""
        self.shards[shard].excess = slowdown if slowdown > _JUMP else 1.0

    def observe(self, samples: Sequence[ShardSample], is_steady: bool) -> None:
        """`is_steady`: steps are of the size that they have been."""
        paces, self._steady_samples = {}, self._steady_samples * is_steady
        for shard, sample in zip(self.shards, samples, strict=True):
            shard.throttled = sample.throttled
            if sample.predicted:
                paces[shard] = sample.own_seconds / sample.predicted
                shard.ran(paces[shard], crowding=max(1, sample.seconds / sample.own_seconds))
            elif sample.rivals is not None:
                shard.idled(sample.rivals)
        if paces:
            self._find_excess({s: s.pace / s.usual for s in self.shards if s.pace})
            self._learn_usual({s: pace / s.usual for s, pace in paces.items() if s.excess == 1})

    def _find_excess(self, relative: dict[ShardEstimate, float]) -> None:
        # Others only ever slow a device down, so the quicker half shows the common pace.
        common = geometric_mean(sorted(relative.values())[: max(1, len(relative) // 2)])
        self._steady_samples += 1
        # A shard that runs alone has only its own past to be held against.
        is_alone = len(relative) == 1 and self._steady_samples > _SETTLING_SAMPLES
        if is_alone:
            common = self._scale
        for shard, pace in relative.items():
            bar = _THROTTLED_JUMP if shard.throttled else _JUMP
            bar = bar**0.5 if shard.excess > 1 else bar
            is_sure = shard.excess > 1 or shard.recent_samples > _SETTLING_SAMPLES
            is_jump = is_sure and pace / common > bar
            shard.excess = pace / common if is_jump else 1.0
        if steady := [pace for shard, pace in relative.items() if shard.excess == 1]:
            rate = _ALONE if is_alone else 1
            self._scale = _toward(self._scale, geometric_mean(steady), rate)

    def _learn_usual(self, relative: dict[ShardEstimate, float]) -> None:
        for shard, pace in relative.items():
            weight = 1 / min(_PROBE_SAMPLES + shard.samples, _MEMORY_SAMPLES)
            shard.usual *= (pace / geometric_mean(relative.values())) ** weight


def _toward(old: float, new: float, rate: float = _QUICK) -> float:
    return old + rate * (new - old)


class Profiler:
    def __init__(
        self,
        shards: Sequence[Shard],
        budgets: Budgets,
        readings: Callable[[], Sequence[DeviceReading]],
    ) -> None:
        self.readings = readings
        self._shards, self._budgets = shards, budgets
        self._costs: CostModel | None = None
        self._probing = asyncio.Lock()
        self._busy_at = [0.0] * len(shards)
        self._probed_at = [time.monotonic()] * len(shards)

    async def costs(self) -> CostModel:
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
                self._costs = CostModel(work, _even_out(speeds, kinds), [1.0] * len(speeds))
        links = {index: shard.link for index, shard in enumerate(self._shards) if shard.link}
        return replace(self._costs, links=links, hidden_bytes=self._budgets.footprint.hidden_bytes)

    def samples(self, layout: Layout, is_serving: bool) -> list[ShardSample]:
        """Since the last call."""
        now, devices, costs = time.monotonic(), self._budgets.devices, self._costs
        timings = [shard.take_timings() for shard in self._shards]
        for index, layers in enumerate(layout.ranges):
            if timings[index] or (layers and is_serving):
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
            samples.append(ShardSample(seconds, own, predicted, rivals, reading.throttled or ()))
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

    async def _probe(self, index: int) -> DeviceSpeed | None:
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


def _some(timings: Sequence[StepTiming]) -> Sequence[StepTiming]:
    """A fast model makes hundreds a second, and a few tell as much."""
    return timings[:: len(timings) // 16 + 1]


def _overlap(a: Device, b: Device) -> bool:
    is_anywhere = not (a.numbers and b.numbers)
    return a.memory == b.memory and (is_anywhere or not set(a.numbers).isdisjoint(b.numbers))


def _even_out(speeds: list[DeviceSpeed], kinds: Sequence[object]) -> list[DeviceSpeed]:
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
            DeviceSpeed(
                *(geometric_mean(max(x, 1e-12) for x in xs) for xs in zip(*alike, strict=True))
            )
        )
    return evened
