"""The elastic KV pool: when it grows and shrinks, and how that is done while serving."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ...core.concurrency import run_blocking
from ...core.errors import EngineError, LayershiftError, ShardLostError
from ...core.kv_layout import PAGE_ROWS
from ...core.kv_spec import Capacity
from ...core.layout import Layout
from ...core.protocols import Shard
from ...core.request import Json
from ..loop import EngineLoop
from .budget import Budgets
from .expert_caches import ExpertCaches
from .migration import ShardTimeout, load_layers
from .pool_size import Claim, PoolRoom, PoolSizer

log = logging.getLogger("layershift")

_LEAST_CHANGE = 0.05  # of the context; less is not worth a pause, unless something requires it
_CALM_SECONDS = 5.0  # for which room must stay free before the pool takes it unasked
_WISH_SECONDS = 600.0  # for which the pool stays ready for a conversation's next turn
_RETRY_SECONDS = 60.0  # after the pool could not be changed
_DRIFT = 0.005  # of a budget, before the room is worked out again


class _Survey(NamedTuple):
    """The room that was last worked out, and what from."""

    budgets: Budgets
    basis: object
    room: PoolRoom


class ElasticPool:
    """Decides the pool's context and the longest sequence, and resizes the pool.

    It owns whether the context is fixed, and the memory of recent demand. Hold the placement lock.
    """

    def __init__(
        self,
        loop: EngineLoop,
        sizer: PoolSizer,
        caches: ExpertCaches,
        fixed: int | None,
        timeout: float,
    ) -> None:
        """`timeout` is the seconds for which a shard may be silent."""
        self.sizer, self.fixed, self._caches = sizer, fixed, caches
        self.changed_at = 0.0  # when it last freed or took memory
        self._loop, self._scheduler, self._timeout = loop, loop.scheduler, timeout
        self._wish, self._wish_ends = 0, 0.0
        self._survey: _Survey | None = None
        self._grow_at: float | None = None
        self._retry_at = 0.0
        self._resizes, self._pause_seconds = 0, 0.0

    @property
    def capacity(self) -> Capacity:
        return self._scheduler.capacity

    @property
    def _layout(self) -> Layout:
        return self._loop.executor.layout

    @property
    def reserved(self) -> Capacity:
        """The part of the pool that the balancer's layouts must have room for."""
        context = self.fixed or max(self.sizer.usual, self._wish)
        return self.sizer.sized(min(context, self.capacity.context))

    @property
    def is_backing_off(self) -> bool:
        return time.monotonic() < self._retry_at

    def status(self) -> Json:
        pools = self._scheduler.blocks.pools.items()
        used = (len(own.refcounts) * PAGE_ROWS * p.stride for p, own in pools if p.keeps_all)
        return {
            "fixed": self.fixed is not None,
            "used_tokens": min(self.capacity.context, max(used, default=0)),
            "resizes": self._resizes,
            "pause_ms": 1000 * self._pause_seconds,
        }

    def claim(self) -> Claim:
        """What is asked of the pool now. The demand is remembered for a while."""
        demand, now = self._scheduler.demand(), time.monotonic()
        if (wish := self.sizer.wish(demand)) >= self._wish or now > self._wish_ends:
            self._wish, self._wish_ends = wish, now + _WISH_SECONDS
        return Claim(self.fixed, demand, self._wish)

    async def room(
        self, budgets: Budgets, layout: Layout, fixed: int | None, may_move: bool = False
    ) -> PoolRoom:
        return await run_blocking(self.sizer.room, budgets, layout, fixed, may_move)

    async def update_limit(self, budgets: Budgets, may_move: bool) -> PoolRoom:
        """Set the longest sequence to what the pool could grow for, and return the room."""
        survey, basis = self._survey, (self._layout, self.fixed, may_move)
        if not survey or survey.basis != basis or budgets.differs_from(survey.budgets, _DRIFT):
            survey = self._survey = _Survey(budgets, basis, await self.room(budgets, *basis))
        limit = max(
            self.capacity.sequence_tokens, 0 if self.is_backing_off else survey.room.longest
        )
        if limit != self._scheduler.limit.tokens:
            self._loop.set_limit(limit)
        return survey.room

    async def due(self, budgets: Budgets, room: PoolRoom, claim: Claim) -> int:
        """The context to change to now, as budgets and demand drift. It may be the present one.

        The pool shrinks at once if it does not fit, and grows at once for a sequence. Otherwise it
        changes only if that is worth it, and grows only into room that has lasted.
        """
        sizer, present, demand = self.sizer, self.capacity.context, claim.demand
        if self.is_backing_off or present == self.fixed:
            return present
        change = sizer.context(room, claim, present) / present - 1
        if not budgets.fits(self.capacity, self._layout):
            is_due = present > sizer.floor(claim)
        elif self.fixed:  # a resize that failed has left it smaller
            is_due = change > 0
        elif change > _LEAST_CHANGE:
            self._grow_at = self._grow_at or time.monotonic() + _CALM_SECONDS
            is_due = demand.total > present or time.monotonic() >= self._grow_at
        else:
            self._grow_at = None
            is_due = change < -_LEAST_CHANGE or (change > 0 and demand.reach > present)
        if not is_due:
            return present
        exact = await self.room(budgets, self._layout, self.fixed)
        return max(sizer.context(exact, claim, present), min(present, sizer.floor(claim)))

    def back_off(self, problem: str) -> None:
        """Leave the pool as it is for a while, and serve only the sequences that fit it."""
        self._retry_at, self._wish, self._grow_at = time.monotonic() + _RETRY_SECONDS, 0, None
        log.warning(
            "%s Sequences have up to %d tokens for now.", problem, self.capacity.sequence_tokens
        )

    async def set_context(self, context: int, budgets: Budgets) -> float:
        """Resize the pool, and the expert caches around it. Whichever shrinks goes first."""
        layout, cached = self._layout, self._caches.nbytes(self._layout)
        try:
            if context > self.capacity.context:
                await self._caches.fit(budgets, self.sizer.sized(context), layout)
            return await self.resize(context)
        finally:
            await self._caches.fit(budgets, self.capacity, layout)
            if self._caches.nbytes(layout) != cached:
                self.changed_at = time.monotonic()

    async def try_context(self, context: int, budgets: Budgets) -> float:
        """Like `set_context`, but a failure only backs off. A sequence that is waiting for the pool
        to grow gets as much as can be had."""
        reach, problem, pause = self.claim().demand.reach, None, 0.0
        is_waiting = self.capacity.context < reach < context
        for each in (context, (context + reach) // 2, reach) if is_waiting else (context,):
            if self._loop.is_interrupted:  # the recovery sizes the pool
                return 0
            try:
                pause = await self.set_context(each, budgets)
                break
            except LayershiftError as error:
                problem = problem or str(error)
        if problem and not self._loop.is_interrupted:
            self.back_off(problem)
        return pause

    async def load_layers(
        self, layout: Layout, context: int, on_loaded: Callable[[int, int], None]
    ) -> Capacity:
        """Load a layout after the KV was lost, with less than this context if memory runs out."""
        least = self.sizer.least(Claim(self.fixed))
        while True:
            capacity, shards = self.sizer.sized(context), self._loop.executor.shards
            try:
                await load_layers(shards, layout, capacity, on_loaded, self._timeout)
            except MemoryError:
                if context <= least:
                    raise
                context = max(least, context // 2)
            else:
                return capacity

    async def resize(self, context: int) -> float:
        """Change the context of the serving layout. Returns the seconds for which batches paused.

        A failure loses no KV, since no shard ever has fewer pages than the scheduler hands out: a
        pool shrinks in the scheduler first, and grows on the shards first.
        """
        before, capacity = self.capacity, self.sizer.sized(context)
        if context == before.context:
            return 0
        try:
            async with self._loop.vacate(capacity, self._timeout) as paused:
                await (self._shrink if context < before.context else self._grow)(capacity)
        except Exception as error:
            cause = str(error).rstrip(".") or repr(error)
            if isinstance(error, TimeoutError):
                cause = f"a shard did not answer within {self._timeout:g} s"
            raise EngineError(
                f"The KV pool could not be given {context} tokens: {cause}."
            ) from error
        seconds = time.perf_counter() - paused
        self._resizes, self._pause_seconds = self._resizes + 1, self._pause_seconds + seconds
        self._grow_at, self._retry_at, self.changed_at = None, 0.0, time.monotonic()
        log.info("The KV pool goes from %d tokens to %d.", before.context, context)
        return seconds

    async def _shrink(self, capacity: Capacity) -> None:
        moves = self._scheduler.blocks.plan_moves(capacity)
        if any(moves.values()):
            await self._on_every_shard(lambda shard: shard.copy_pages(moves))
        self._scheduler.resize(capacity, moves)
        await self._reallocate(capacity)

    async def _grow(self, capacity: Capacity) -> None:
        try:
            await self._reallocate(capacity)
        except (MemoryError, EngineError) as error:
            if not isinstance(error, ShardLostError):
                await self._reallocate(self.capacity)  # or those that grew would keep the memory
            raise
        self._scheduler.resize(capacity, {})

    async def _reallocate(self, capacity: Capacity) -> None:
        pools = self._scheduler.blocks.pools
        used = {pool: pools[pool].high_water_mark for pool in capacity.pools}
        await self._on_every_shard(lambda shard: shard.resize_kv(capacity, used))

    async def _on_every_shard(self, call: Callable[[Shard], Coroutine[Any, Any, None]]) -> None:
        """Call the shards with layers, all at once. A failure is raised when all have ended."""
        shards = [shard for shard, _ in self._loop.executor.stages]
        calls = ShardTimeout(shards, self._timeout)
        ends = await asyncio.gather(*(calls.call(call(s)) for s in shards), return_exceptions=True)
        for shard, end in zip(shards, ends, strict=True):
            if isinstance(end, ShardLostError):
                raise end
            # Later batches might overtake a call that a node has not answered.
            if shard.link and isinstance(end, TimeoutError):
                raise ShardLostError(f"{shard.device} did not answer within {self._timeout:g} s.")
        for end in filter(None, ends):
            raise end
