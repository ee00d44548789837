"""The cost of experts that a cache misses: how many they are, and how long they take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from ...core.batch import MAX_SMALL_STEP, BatchLoad
from ...core.devices import DeviceSpeed
from ...core.layout import LayerWork

Table = NDArray[np.float64]  # as in `cost_model`, which imports this

SHARES = np.linspace(0, 1, 33)  # of a layer's experts in the cache. Costs have a row for each
_HANDOVER_SECONDS = 20e-6  # from a GPU to the CPU's threads and back, in each layer


@dataclass(frozen=True, eq=False)
class MissCosts:
    """Predicts the time of offloaded layers, for a cache that holds their hottest experts."""

    odds: Table  # [layer, expert]: that a token uses it, the highest first. 0 if it is resident
    expert_bytes: Table  # [layer]: the size of one
    shares: Table  # [shard, start, end]: what a shard with those layers caches of their experts
    read_speed: float
    cpu: DeviceSpeed | None = None  # set if the CPU computes the misses
    # A miss rate from the heat is raised to this power, since recent use predicts better than heat.
    locality: float = 1.0

    @cached_property
    def used(self) -> Callable[[float], tuple[Table, Table]]:
        """For a step's tokens: the experts that it uses in each layer, and [share, layer]: the part
        of them that misses."""
        return lru_cache(maxsize=8)(self._used)

    def _used(self, tokens: float) -> tuple[Table, Table]:
        used = 1 - (1 - self.odds) ** tokens
        colder = np.pad(used[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))
        cached = np.outer(np.count_nonzero(self.odds, axis=1), SHARES)
        missed = (
            np.take_along_axis(colder, edge(cached).astype(int), axis=1) / 2
            for edge in (np.floor, np.ceil)
        )
        rates = np.add(*missed).T / np.maximum(colder[:, 0], 1e-12)
        return colder[:, 0], rates**self.locality

    def miss_rate(self, shard: int, layers: range, tokens: float) -> float:
        used, rates = self.used(tokens)
        total = float(used[layers.start : layers.stop].sum())
        return self.of_stage(shard, layers, rates * used) / total if total else 0

    def layer_seconds(
        self, resident: Table, work: LayerWork, speed: DeviceSpeed, slowness: float, load: BatchLoad
    ) -> tuple[Table, Table]:
        """[share, layer]: each layer's seconds, and those that it takes of the CPU's threads.

        `resident` has the seconds without misses. `slowness` is the device's, and not the CPU's.
        """
        used, rates = self.used(load.tokens)
        missed, link = rates * used * self.expert_bytes, speed.upload_bytes_per_second
        uploads = missed / link if link else 0 * missed
        if not self.cpu:
            return resident + slowness * missed / self.read_speed + uploads, 0 * missed
        if not link:  # a CPU shard computes every expert in place, on the same cores
            return resident + 0 * missed, resident + 0 * missed
        products = load.tokens * work.expert_products * (used > 0)
        on_cpu = self.cpu.seconds(missed, self.used(1)[1] * products)
        on_gpu = slowness * speed.seconds(used * self.expert_bytes, products)
        seconds = resident - on_gpu + np.maximum(on_gpu * (1 - rates), on_cpu)
        seconds += _HANDOVER_SECONDS * (used > 0)
        if load.tokens > MAX_SMALL_STEP:
            # The link and the CPU share the misses, a layer ahead. That needs slots as buffers.
            on_cpu[1:] *= uploads[1:] / np.maximum(uploads[1:] + on_cpu[1:], 1e-12)
            seconds[1:] = np.maximum(resident, on_cpu[1:])
        return seconds, on_cpu

    def of_stage(self, shard: int, layers: range, values: Table) -> float:
        """Sum a table of [share, layer] over a shard's layers, at the share that it caches."""
        sums = values[:, layers.start : layers.stop].sum(axis=1)
        return float(np.interp(self.shares[shard, layers.start, layers.stop], SHARES, sums))

    def of_all_stages(self, shard: int, values: Table) -> Table:
        """`of_stage` for every range of layers, as [start, end]."""
        before = np.pad(values.cumsum(axis=1), ((0, 0), (1, 0)))
        row = self.shares[shard] * (len(SHARES) - 1)
        low = np.minimum(row.astype(int), len(SHARES) - 2)
        start, end = np.indices(row.shape)
        less, more = (before[at, end] - before[at, start] for at in (low, low + 1))
        return np.asarray(less + (row - low) * (more - less))
