"""What is measured of offloaded experts: their heat, the caches' hit rates, and the CPU's speed."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...core.devices import Device, DeviceSpeed
from ...core.kv_spec import Capacity
from ...core.protocols import StepTiming
from .budget import Budgets
from .expert_offload import ExpertOffloadPlan
from .miss_costs import MissCosts

# Typical bytes a second of stores that must read, since a plan does not reach its store.
_DISK_SPEED, _OTHER_SPEED = 2e9, 1e8
_PRIOR_HEAT = 4  # added to each expert, so that a few tokens do not look like a hot set
_LEARNING_RATE = 0.02  # slow, since a cache that has just changed misses more for a while
_LOCALITY = 0.5, 4.0  # the least and the most
_RARE = 0.01  # a miss rate that costs a step next to nothing


class ExpertCounts(Protocol):
    """What the shards count of the experts' use, by layer."""

    heat: NDArray[np.int64]
    hits: NDArray[np.int64]
    misses: NDArray[np.int64]


class MissProfiler:
    """Keeps `MissCosts` in line with the heat, the observed hits and the budgets."""

    def __init__(
        self,
        offload: ExpertOffloadPlan,
        capacity: Capacity,
        counts: ExpertCounts,
        measure_cpu: Callable[[], Awaitable[DeviceSpeed]],
    ) -> None:
        """`measure_cpu` probes all the threads of this machine's CPU."""
        self._offload, self._counts, self._measure_cpu = offload, counts, measure_cpu
        self._sizes = offload.initial.budgets.memory_limits(capacity).sizes
        self._cpu: DeviceSpeed | None = None
        self._locality = 1.0
        self._seen = np.zeros((2, len(counts.hits)), np.int64)
        self._recent = self._seen.copy()  # each layer's hits and misses, when it last had any

    async def probe(self, devices: Sequence[Device], speeds: Sequence[DeviceSpeed]) -> None:
        """Find the speed at which the CPU computes misses. A shard on all its cores has that."""
        if self._offload.store == "host":
            own = [speed for d, speed in zip(devices, speeds, strict=True) if d == Device("cpu")]
            self._cpu = own[0] if len(own) == 1 else await self._measure_cpu()

    def costs(self, budgets: Budgets) -> MissCosts:
        caches, work = self._offload.caches, budgets.footprint.work
        odds, sizes = np.zeros(self._counts.heat.shape), np.zeros(len(work))
        for layer, (count, size) in caches.stacks.items():
            heat = -np.sort(-self._counts.heat[layer, :count]) + _PRIOR_HEAT
            odds[layer, :count] = np.minimum(
                1, work[layer].expert_share * count * heat / heat.sum()
            )
            sizes[layer] = size
        speed = _DISK_SPEED if self._offload.store in ("disk", "host") else _OTHER_SPEED
        shares = caches.shares(budgets, self._sizes)
        return MissCosts(odds, sizes, shares, speed, self._cpu, self._locality)

    def observe(self, costs: MissCosts, timings: Sequence[Sequence[StepTiming]]) -> None:
        """Compare each shard's misses since the last call with those predicted for its steps."""
        seen, self._seen = self._seen, np.stack([self._counts.hits, self._counts.misses])
        self._recent = np.where((new := self._seen - seen).any(axis=0), new, self._recent)
        for shard, steps in enumerate(timings):
            if not steps or (observed := self._miss_rate(steps[0].layers)) is None:
                continue
            # The counts include prompts, which use hot and cold experts alike.
            if any(step.load.tokens > step.load.outputs for step in steps):
                continue
            tokens = sum(step.load.tokens for step in steps) / len(steps)
            from_heat = costs.miss_rate(shard, steps[0].layers, tokens) ** (1 / costs.locality)
            if _RARE < from_heat < 1 - _RARE:
                found = np.clip(math.log(max(observed, 1e-3), from_heat), *_LOCALITY)
                self._locality += _LEARNING_RATE * (float(found) - self._locality)

    def has_misses(self, layers: range) -> bool:
        """Whether recent steps of these layers have waited for experts."""
        return (self._miss_rate(layers) or 0) > _RARE

    def _miss_rate(self, layers: range) -> float | None:
        hits, misses = self._recent[:, layers.start : layers.stop].sum(axis=1)
        return float(misses / (hits + misses)) if hits + misses else None
