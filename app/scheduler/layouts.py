"""The one owner of the layout. Users, budgets and the balancer change it in turn."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from ..core.errors import ConflictError, LayershiftError
from ..core.layout import Layout
from .balancer import Balancer, Decision
from .budgets import Budgets
from .costs import Costs
from .moves import Move, Moved, UnderWay
from .observer import Observer
from .pipeline import Pipeline
from .placement import nearest, series

log = logging.getLogger("layershift")

TICK_SECONDS = 0.5
_RETRY_SECONDS = 15  # after a move that failed


@dataclass
class MoveTotals:
    count: int = 0
    moved_bytes: int = 0
    pause_ms: float = 0


class Layouts:
    def __init__(
        self,
        pipeline: Pipeline,
        budgets: Budgets,
        observer: Observer,
        balancer: Balancer,
        timeout: float,
    ) -> None:
        self.budgets, self.balancer = budgets, balancer
        self.balancing = False
        self.version = 1
        self.moves = MoveTotals()
        self.under_way: UnderWay | None = None
        self.latest: Moved | None = None
        self._pipeline, self._observer, self._timeout = pipeline, observer, timeout
        self._capacity = pipeline.scheduler.capacity
        self._chosen = pipeline.layout  # what to return to when a budget allows
        self.turn = asyncio.Lock()
        self._moved_at = self._retry_at = 0.0

    @property
    def current(self) -> Layout:
        return self._pipeline.layout

    async def check(self, target: Layout, expected_version: int | None = None) -> list[Layout]:
        """The moves that lead to a layout. Raises if there are none."""
        if expected_version not in (None, self.version):
            raise ConflictError(
                f"The layout is at version {self.version}, not {expected_version}. "
                "Read the status, then try again."
            )
        if self._pipeline.is_interrupted:
            waiting = "A lost node's layers are being placed again. Try again in a moment."
            raise ConflictError(self._pipeline.outage or waiting)
        for shard, layers in zip(self._pipeline.shards, target.ranges, strict=True):
            if layers and shard.problem:
                raise ConflictError(f"{shard.problem} Give it no layers until it is back.")
        return await asyncio.to_thread(self._series, target, self.budgets)

    async def predict(self, layout: Layout) -> float:
        """Tokens a second, for the traffic of late."""
        traffic, costs = self.balancer.traffic(), await self._observer.costs()
        return traffic.tokens / self.balancer.adjusted(costs).cycle(layout, traffic)

    async def resize(self, target: Layout, expected_version: int | None) -> Moved:
        async with self.turn:
            steps = await self.check(target, expected_version)
            was_balancing, self.balancing, start = self.balancing, False, self.current
            self.balancer.end_trial()
            try:
                moved = await self._move(steps)
            except LayershiftError:
                self.balancing |= was_balancing and self.current == start  # nothing has changed
                raise
            self._chosen = target
            return moved

    async def set_budget(self, shard: int, nbytes: int) -> Moved:
        async with self.turn:
            return await self.suit(
                self.budgets.with_cap(shard, nbytes), f"Shard {shard} has a new budget"
            )

    async def suit(self, budgets: Budgets, reason: str) -> Moved:
        """As few layers leave as must, and return when they can. If no layout suits the new
        budgets, the old ones stay. The caller has the turn."""
        if not (target := await self.nearest(budgets)):
            needs = budgets.describe(self._capacity)
            raise ConflictError(f"No layout fits that budget: {needs}. Allow more.")
        moved = Moved()
        if target != self.current and not self._pipeline.is_interrupted:
            steps = await asyncio.to_thread(self._series, target, budgets)
            moved = await self._carry_out(await self._propose(target, reason), steps)
        self.budgets = budgets
        return moved

    async def nearest(self, budgets: Budgets) -> Layout | None:
        return await asyncio.to_thread(nearest, self._chosen, budgets.room(self._capacity))

    async def resume(self, target: Layout, reason: str) -> None:
        """End an interruption, on a layout that the shards have loaded. The caller has the turn."""
        if target != self.current:
            await self._propose(target, reason)
            self.version += 1
        self._moved_at = time.monotonic()
        self.balancer.moved()
        self._pipeline.resume(target)

    async def watch(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self._look()
            except LayershiftError as error:
                log.warning("The balancer could not move: %s", error)
            except Exception:
                log.exception("The balancer failed, and is now off.")
                self.balancing = False

    async def _look(self) -> None:
        samples = self._observer.samples(self._pipeline)
        if self.turn.locked() or self._pipeline.is_interrupted:
            return  # a move disturbs both timings and readings
        async with self.turn:
            self.balancer.observe(samples, self._pipeline.load())
            if time.monotonic() > self._moved_at + 2 * TICK_SECONDS:  # readings lag
                readings = self._observer.readings()
                self.budgets = self.budgets.following(readings, self._capacity, self.current)
            has_choice = len(self.current.boundaries) > 1
            if not (self.balancing and has_choice) or time.monotonic() < self._retry_at:
                return
            if found := await self._observer.probe_an_empty_shard(self.current, self.budgets):
                self.balancer.estimates.probed(*found)
            decision = await asyncio.to_thread(self._decide, await self._observer.costs())
            if decision and not self.balancing:  # it was switched off meanwhile
                self.balancer.decisions.remove(decision)
                self.balancer.end_trial()
            elif decision:
                was_chosen = self.current == self._chosen
                await self._carry_out(decision, None)
                if was_chosen:
                    self._chosen = self.current

    def _decide(self, probed: Costs) -> Decision | None:
        room = self.budgets.room(self._capacity)
        return self.balancer.decide(time.monotonic(), self.current, probed, room)

    async def _propose(self, target: Layout, reason: str) -> Decision:
        probed = await self._observer.costs()
        return self.balancer.propose(time.monotonic(), self.current, target, probed, reason)

    async def _carry_out(self, decision: Decision, steps: list[Layout] | None) -> Moved:
        try:
            moved = await self._move(steps or await self.check(decision.target))
        except LayershiftError as error:
            decision.outcome = f"failed: {error}"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self.balancer.moved()
            raise
        log.info("%s Moved to %s.", decision.reason, list(decision.target.boundaries))
        return moved

    def _series(self, target: Layout, budgets: Budgets) -> list[Layout]:
        capacity, current = self._capacity, self.current
        if target == current:
            return []
        if not budgets.fits(capacity, target):
            needs = budgets.describe(capacity, target)
            raise ConflictError(
                f"That layout does not fit: {needs}. Give the full device fewer layers."
            )
        if steps := series(current, target, partial(budgets.fits_move, capacity)):
            return steps
        raise ConflictError(
            "That layout fits, but not even one layer can be in two places on the way: "
            f"{budgets.describe(capacity, current, target)}. Allow more memory, or lower -c."
        )

    async def _move(self, steps: list[Layout]) -> Moved:
        """Each is a valid layout, so a failure leaves the last one reached serving."""
        start, total, began = self.current, Moved(), time.perf_counter()
        layers = sum(a.moved_layers(b) for a, b in pairwise([start, *steps]))
        progress = UnderWay((steps[-1] if steps else start).boundaries, layers)
        for target in steps:
            self.under_way = progress
            try:
                moved = await Move(
                    self._pipeline, self.budgets.footprint, target, self._timeout, progress
                ).run()
            finally:
                self._moved_at, self.under_way = time.monotonic(), None
            self.version += 1
            self.moves.count += 1
            self.moves.moved_bytes += moved.nbytes
            self.moves.pause_ms += 1000 * moved.pause_seconds
            self.balancer.moved()
            pause = max(total.pause_seconds, moved.pause_seconds)
            total = Moved(start.moved_layers(target), total.nbytes + moved.nbytes, pause)
        total = replace(total, seconds=time.perf_counter() - began)
        if steps:
            self.latest = total
        if total.seconds > TICK_SECONDS:
            self.balancer.move_bytes_per_second = total.nbytes / total.seconds
        self._observer.samples(self._pipeline)  # discard those from during the move
        return total
