"""The size of the KV pool: the context that budgets, a layout and the sequences call for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.kv_spec import Capacity
from ...core.layout import Layout
from ..kv.demand import Demand
from .budget import Budgets, with_context
from .expert_caches import OF_FREE_RAM, CacheSizer
from .initial import MODEST_CONTEXT
from .solver import largest_that, nearest

_LEAST_CONTEXT = 256  # below what a start accepts, since a server that is up should stay so
_RESTING_OF_FREE_RAM = 0.25  # cached pages fill the pool in time, and other programs need RAM too


class Claim(NamedTuple):
    """What is asked of the pool, in tokens."""

    fixed: int | None = None  # by `-c` or a resize. Then nothing else counts
    demand: Demand = Demand()
    wish: int = 0  # what sequences have needed lately, with room to grow


class PoolRoom(NamedTuple):
    """The contexts that one layout has room for."""

    resting: int  # in memory that nothing else has a use for
    growing: int  # for sequences that need it, at the cost of the expert caches
    most: int  # with all of the budgets
    longest: int = 0  # the sequence that an elastic pool could grow for, perhaps in another layout


@dataclass(frozen=True)
class PoolSizer:
    """Works out contexts, and layouts that have room for them. It is pure, and its searches block.

    Without a fixed context, memory goes to these in turn: a modest pool, the usual pool, the expert
    caches, and a pool of the trained length. Sequences that need more come before the caches.
    """

    capacity: Capacity  # any: all sizes but the context's stay as they are in it
    trained: int
    usual: int  # the context that the balancer leaves room for
    caches: CacheSizer
    kept_cache: int  # bytes of the expert caches that the pool does not grow into

    def sized(self, context: int) -> Capacity:
        return with_context(self.capacity, context, self.trained)

    def floor(self, claim: Claim) -> int:
        """The context down to which the pool shrinks before layers have to move."""
        return claim.fixed or max(min(MODEST_CONTEXT, self.usual), claim.demand.reach)

    def least(self, claim: Claim) -> int:
        """The smallest context that may be chosen, if nothing else helps."""
        return claim.fixed or max(min(_LEAST_CONTEXT, self.usual), claim.demand.least)

    def wish(self, demand: Demand) -> int:
        """Round a demand up, so that a growing conversation needs few resizes."""
        context = self.usual
        while context < demand.total:
            context += -(-context // 2)
        return min(context, self.trained)

    def room(
        self, budgets: Budgets, layout: Layout, fixed: int | None = None, may_move: bool = False
    ) -> PoolRoom:
        """`may_move` says whether layers would move to make room for a long sequence."""
        most = self.largest(budgets, layout, fixed or self.trained)
        if fixed:
            return PoolRoom(most, most, most)
        cache = int(self.caches.most_bytes / self.caches.least_usable(budgets))
        resting, growing = (
            self.largest(self._leaving(budgets, layout, nbytes, share), layout, most)
            for nbytes, share in ((cache, _RESTING_OF_FREE_RAM), (self.kept_cache, OF_FREE_RAM))
        )
        longest = min(max(growing, self.usual), most)
        if may_move and longest < self.trained:
            elsewhere = self._largest_anywhere(self._for_growth(budgets, layout), self.trained)
            longest = max(longest, elsewhere)
        return PoolRoom(resting, growing, most, longest)

    def context(self, room: PoolRoom, claim: Claim, present: int = 0) -> int:
        """The context to have. A pool that has grown stays so, unless expert caches pay for it."""
        grown = max(claim.wish, 0 if self.caches.most_bytes else present)
        wanted = max(self.usual, room.resting, min(grown, room.growing), claim.demand.reach)
        return min(wanted, room.most)

    def largest(self, budgets: Budgets, layout: Layout, most: int) -> int:
        """The largest context up to `most` that fits in this layout, or 0."""
        return largest_that(lambda context: budgets.fits(self.sized(context), layout), most)

    def nearest(self, budgets: Budgets, wanted: Layout, claim: Claim, least: int) -> Layout | None:
        """The layout closest to `wanted` with room for the floor or, failing that, for as much as
        any layout has. None if that is less than `least`."""
        context = self._largest_anywhere(budgets, max(self.floor(claim), least))
        return self._nearest(budgets, wanted, context) if context >= least else None

    def roomier(self, budgets: Budgets, layout: Layout, claim: Claim) -> Layout | None:
        """The closest layout in which the pool can grow for the longest sequence, if any."""
        budgets = self._for_growth(budgets, layout)
        context = self._largest_anywhere(budgets, claim.wish)
        return self._nearest(budgets, layout, context) if context >= claim.demand.reach else None

    def _nearest(self, budgets: Budgets, wanted: Layout, context: int) -> Layout | None:
        return nearest(wanted, budgets.memory_limits(self.sized(context)))

    def _largest_anywhere(self, budgets: Budgets, most: int) -> int:
        any_layout = Layout((budgets.footprint.layers,) * len(budgets.devices))
        return largest_that(lambda context: bool(self._nearest(budgets, any_layout, context)), most)

    def _for_growth(self, budgets: Budgets, layout: Layout) -> Budgets:
        """The budgets for moving layers to make room. If GPUs have every layer, they keep them."""
        budgets = self._leaving(budgets, layout, self.kept_cache, OF_FREE_RAM)
        cpus = [shard for shard, device in enumerate(budgets.devices) if device.kind == "cpu"]
        for shard in () if any(layout.ranges[shard] for shard in cpus) else cpus:
            budgets = budgets.with_cap(shard, 0)
        return budgets

    def _leaving(self, budgets: Budgets, layout: Layout, cache: int, of_ram: float) -> Budgets:
        """The budgets less an expert cache, with only a share of the RAM that is free beside it."""
        budgets = replace(budgets, footprint=self.caches.added_to(budgets.footprint, cache))
        return budgets.with_share_of_ram(of_ram, self.sized(self.usual), layout)
