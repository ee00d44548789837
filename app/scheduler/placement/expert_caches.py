"""The size of each shard's expert cache, which fills what the shard's budget leaves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from ...core.errors import LayershiftError
from ...core.kv_spec import Capacity
from ...core.layout import Footprint, Layout
from ...core.protocols import Shard
from .budget import Budgets
from .cost_model import Table
from .solver import MemoryLimit

log = logging.getLogger("layershift")

_GROWTH_SHARES = (1, 1 / 2, 1 / 4, 0)  # of a cache's growth, tried in turn
Slots = list[dict[int, int]]  # of each shard: the cache slots of each of its offloaded layers

OF_FREE_RAM = 0.75  # the rest is for the page cache, and for snapshots
_GOLDEN = 0.618034  # its multiples spread evenly between 0 and 1
_LEAST_GROWTH = 0.02  # of the caches; less is not worth filling them again
_CALM_SECONDS = 5.0  # for which room must stay free before a cache takes it
_RETRY_SECONDS = 60.0  # after a cache could not be changed


@dataclass(frozen=True)
class CacheSizer:
    """Works out the cache slots that budgets leave for each layer. It is pure."""

    stacks: Mapping[int, tuple[int, int]]  # of each offloaded layer: experts, and bytes each
    shards: frozenset[int]  # those that have a cache
    cap: int | None = None  # --expert-cache, for all shards together

    @property
    def total_bytes(self) -> int:
        return sum(count * size for count, size in self.stacks.values())

    @property
    def most_bytes(self) -> int:
        """The size of all caches if memory were no limit."""
        most = self.total_bytes * bool(self.shards)
        return most if self.cap is None else min(most, self.cap)

    def nbytes(self, slots: Mapping[int, int]) -> int:
        return sum(count * self.stacks[layer][1] for layer, count in slots.items())

    def added_to(self, footprint: Footprint, nbytes: int) -> Footprint:
        """The footprint if every offloaded layer had its share of a cache of this size."""
        stacks = self.stacks.items()
        shares = [
            (frozenset({i}), nbytes * n * size // self.total_bytes) for i, (n, size) in stacks
        ]
        return replace(footprint, weights=[*footprint.weights, *shares])

    def least_usable(self, budgets: Budgets) -> float:
        """The least share of its room that any shard's cache takes."""
        limits = (limit for limit in budgets.limits() if limit.shards & self.shards)
        return min((self._usable(budgets, limit) for limit in limits), default=1)

    def slots(self, budgets: Budgets, capacity: Capacity, layout: Layout) -> Slots:
        """Give every layer the same share of its experts, as far as its shard has room."""
        return self._fill(budgets, capacity, [layout], self.most_bytes)

    def slots_in_move(
        self, budgets: Budgets, capacity: Capacity, present: Slots, start: Layout, end: Layout
    ) -> Slots:
        """The slots while both copies of the moving layers exist. No layer that serves gains."""
        fitting = self._fill(budgets, capacity, [start, end], 2 * self.total_bytes)
        rows = zip(fitting, present, self.slots(budgets, capacity, end), strict=True)
        return [
            {layer: min(count, (later | now).get(layer, 0)) for layer, count in own.items()}
            for own, now, later in rows
        ]

    def shares(self, budgets: Budgets, sizes: Table) -> Table:
        """[shard, start, end]: about the share of those layers' experts that a shard would cache.

        `sizes` is as in `MemoryLimits`. Shards with one limit are taken to hold the whole model.
        """
        of_layers = np.zeros(len(sizes))
        for layer, (count, size) in self.stacks.items():
            of_layers[layer + 1] = count * size
        stored = np.maximum(1, of_layers.cumsum()[None, :] - of_layers.cumsum()[:, None])
        shares = np.full((len(budgets.devices), *sizes.shape), self.most_bytes / self.total_bytes)
        for limit in budgets.limits():
            need, experts = (
                (sizes, stored) if len(limit.shards) == 1 else (sizes[0, -1], stored[0, -1])
            )
            fitting = np.maximum(0, limit.nbytes - need) * self._usable(budgets, limit) / experts
            shares[list(limit.shards)] = np.minimum(shares[list(limit.shards)], fitting)
        return shares

    def _fill(
        self, budgets: Budgets, capacity: Capacity, layouts: Sequence[Layout], most: int
    ) -> Slots:
        """Hand out slots in a fixed order until each limit is reached, the narrowest first."""
        held = [
            [layer for layer in self.stacks if any(layer in x.ranges[shard] for x in layouts)]
            for shard in range(len(budgets.devices))
        ]
        shards, layers, sizes = self._order
        is_kept = np.zeros(len(shards), bool)
        for shard in self.shards:
            is_kept |= (shards == shard) & np.isin(layers, held[shard])
        rooms = sorted(budgets.rooms(capacity, *layouts), key=lambda room: len(room.shards))
        limits = [(room.shards, room.nbytes * self._usable(budgets, room)) for room in rooms]
        for covered, nbytes in (*limits, (self.shards, most)):
            is_counted = is_kept & np.isin(shards, list(covered))
            is_kept &= ~is_counted | (np.cumsum(sizes * is_counted) <= nbytes)
        counts = np.zeros((len(held), budgets.footprint.layers), int)
        np.add.at(counts, (shards[is_kept], layers[is_kept]), 1)
        return [{layer: int(counts[i, layer]) for layer in own} for i, own in enumerate(held)]

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        """The shard, the layer and the bytes of every possible slot, in the order of handing out.

        Since the order is fixed, a small change of room changes few layers.
        """
        ranked = sorted(
            ((slot + layer * _GOLDEN % 1) / count, layer, size)
            for layer, (count, size) in self.stacks.items()
            for slot in range(count)
        )
        rows = [(shard, layer, size) for _, layer, size in ranked for shard in self.shards]
        return np.array(rows, np.int64).reshape(-1, 3).T

    def _usable(self, budgets: Budgets, limit: MemoryLimit) -> float:
        """The share of a limit's room that caches take."""
        device = budgets.devices[min(limit.shards)]
        is_ram = device.kind == "cpu" or device.is_integrated
        return OF_FREE_RAM if is_ram and self.cap is None else 1


class ExpertCaches:
    """Owns the present size of every shard's cache, and changes it. Hold the placement lock."""

    def __init__(self, shards: Sequence[Shard], sizer: CacheSizer, timeout: float) -> None:
        """`timeout` is the seconds that one shard's slots may take to change."""
        self._shards, self._sizer, self._timeout = shards, sizer, timeout
        self._slots: Slots = [{} for _ in shards]
        self._grow_at: float | None = None
        self._has_failed = False

    def nbytes(self, layout: Layout) -> list[int]:
        """The bytes that each shard caches now for the layers of this layout."""
        return [
            self._sizer.nbytes({layer: n for layer, n in own.items() if layer in layers})
            for own, layers in zip(self._slots, layout.ranges, strict=True)
        ]

    async def fit(self, budgets: Budgets, capacity: Capacity, layout: Layout) -> None:
        """Fill what the budgets leave. A layer that is yet to load gets its slots as it loads."""
        if self._sizer.stacks:
            await self._resize(self._sizer.slots(budgets, capacity, layout))

    async def make_room(
        self, budgets: Budgets, capacity: Capacity, start: Layout, end: Layout
    ) -> None:
        """Shrink the caches as far as a move needs, and size those of the layers that arrive."""
        if self._sizer.stacks:
            slots = self._sizer.slots_in_move(budgets, capacity, self._slots, start, end)
            await self._resize(slots)

    async def follow(
        self, budgets: Budgets, capacity: Capacity, layout: Layout, now: float
    ) -> bool:
        """Follow budgets that drift. Returns whether a cache changed.

        A cache shrinks at once, but grows only into room that is worth it and that has lasted.
        """
        if not self._sizer.stacks:
            return False
        used, wanted = self.nbytes(layout), self._sizer.slots(budgets, capacity, layout)
        sizes = list(map(self._sizer.nbytes, wanted))
        rooms = budgets.rooms(capacity, layout)
        if not any(sum(used[shard] for shard in room.shards) > room.nbytes for room in rooms):
            if all(new - old <= _LEAST_GROWTH * new for old, new in zip(used, sizes, strict=True)):
                self._grow_at = None
                return False
            if self._grow_at is None:
                self._grow_at = now + (_RETRY_SECONDS if self._has_failed else _CALM_SECONDS)
            if now < self._grow_at:
                return False
        await self._resize(wanted)
        return True

    async def _resize(self, wanted: Slots) -> None:
        """Shrink caches and then grow them, as shards may share a memory.

        A failure never stops serving: it leaves a cache smaller, and `follow` tries again.
        """
        self._slots = [
            {layer: present.get(layer, count) for layer, count in own.items()}
            for own, present in zip(wanted, self._slots, strict=True)
        ]
        failed: set[int] = set()
        silent: set[int] = set()
        for direction, (shard, own) in product((-1, 1), enumerate(self._slots)):
            changes = {at: n for at, n in wanted[shard].items() if direction * (n - own[at]) > 0}
            if changes and shard not in failed:
                least = {layer: own[layer] * (direction > 0) for layer in changes}
                for share in _GROWTH_SHARES if direction > 0 else (1, 0):
                    own |= {at: n + int(share * (changes[at] - n)) for at, n in least.items()}
                    if await self._send(shard, changes, silent, warns=shard not in failed):
                        break
                    failed.add(shard)
        for shard, own in enumerate(self._slots):  # a node that has reconnected knows none of them
            await self._send(shard, own, silent)
        self._grow_at, self._has_failed = None, bool(failed)

    async def _send(
        self, index: int, layers: Collection[int], silent: set[int], warns: bool = True
    ) -> bool:
        """Tell a shard these layers' slots, unless it is lost or has been found `silent`."""
        shard = self._shards[index]
        if not layers or shard.problem or index in silent:
            return False
        try:
            async with asyncio.timeout(self._timeout):
                await shard.set_expert_slots({layer: self._slots[index][layer] for layer in layers})
        except TimeoutError:
            silent.add(index)
            cause = f"it did not answer within {self._timeout:g} s"
        except (LayershiftError, MemoryError) as error:
            cause = str(error).rstrip(".")
        else:
            return True
        if warns:
            log.warning("The expert cache of %s stays smaller for now: %s.", shard.device, cause)
        return False
