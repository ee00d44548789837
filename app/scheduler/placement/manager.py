"""The placement manager: every change of the layout or of the memory budgets goes through it."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise

from ...core.concurrency import run_blocking
from ...core.errors import ConflictError, LayershiftError
from ...core.layout import Layout
from ...core.request import Json
from ..loop import EngineLoop
from .balancer import Balancer, Decision
from .budget import Budgets
from .expert_caches import ExpertCaches
from .migration import Migration, MoveProgress, MoveResult, load_layers
from .profiler import Profiler
from .solver import nearest, series

log = logging.getLogger("layershift")

TICK_SECONDS = 0.5
RETRY_SECONDS = 15  # after a move that failed


@dataclass
class _MoveTotals:
    count: int = 0
    moved_bytes: int = 0
    pause_ms: float = 0


class PlacementManager:
    """Owns the layout and the budgets, and keeps the expert caches within them.

    A user's resize, a new budget, the balancer and the recovery from a lost node all ask it for a
    change. They take turns by `lock`.
    """

    def __init__(
        self,
        loop: EngineLoop,
        budgets: Budgets,
        caches: ExpertCaches,
        profiler: Profiler,
        balancer: Balancer,
        is_balancing: bool,
        timeout: float,
    ) -> None:
        """`timeout` is the seconds for which a shard may be silent during a move."""
        self.budgets, self.timeout = budgets, timeout
        self.version = 1
        self.lock = asyncio.Lock()
        self._loop, self._profiler, self._balancer = loop, profiler, balancer
        self._shards, self._capacity = loop.executor.shards, loop.scheduler.capacity
        self._caches, self._is_balancing = caches, is_balancing
        self._preferred = self.layout  # what to return to when the budgets allow
        self._totals = _MoveTotals()
        self._progress: MoveProgress | None = None
        self._latest: MoveResult | None = None
        self._moved_at, self._retry_at = time.monotonic(), 0.0  # loading was a move too

    @property
    def layout(self) -> Layout:
        return self._loop.executor.layout

    def status(self) -> Json:
        return {
            "version": self.version,
            "balancer": {"enabled": self._is_balancing, "objective": self._balancer.objective},
            "moves": asdict(self._totals),
        }

    def cache_bytes(self) -> list[int]:
        """The present size of each shard's expert cache."""
        return self._caches.nbytes(self.layout)

    def move_status(self) -> Json:
        """The move under way, and the latest that ended."""
        return {
            "under_way": self._progress and asdict(self._progress),
            "latest": self._latest and self._latest.status(),
        }

    def configure_balancer(self, enabled: bool | None, objective: str | None) -> Json:
        """Change the settings that are given. Returns all of them, and the recent decisions."""
        self._balancer.objective = objective or self._balancer.objective
        self._is_balancing = self._is_balancing if enabled is None else enabled
        return {"enabled": self._is_balancing, **self._balancer.status()}

    async def plan_moves(self, target: Layout, expected_version: int | None = None) -> list[Layout]:
        """The series of layouts that leads to `target`. Raises `ConflictError` if there is none."""
        if expected_version not in (None, self.version):
            raise ConflictError(
                f"The layout is at version {self.version}, not {expected_version}. "
                "Read the status, then try again."
            )
        if self._loop.is_interrupted:
            waiting = "A lost node's layers are being placed again. Try again in a moment."
            raise ConflictError(self._loop.problem or waiting)
        for shard, layers in zip(self._shards, target.ranges, strict=True):
            if layers and shard.problem:
                raise ConflictError(f"{shard.problem} Give it no layers until it is back.")
        return await run_blocking(self._series, target, self.budgets)

    async def predict(self, layout: Layout) -> float:
        """The tokens a second that a layout would give under the recent load."""
        traffic, costs = self._balancer.traffic(), await self._profiler.costs(self.budgets)
        return traffic.tokens / self._balancer.adjusted(costs).cycle(layout, traffic)

    async def step_growth(self) -> dict[int, float]:
        """`CostModel.growth` under the present layout, budgets and hit rates."""
        costs = self._balancer.adjusted(await self._profiler.costs(self.budgets))
        return await run_blocking(costs.growth, self.layout, self._balancer.traffic().context)

    async def resize(self, target: Layout, expected_version: int | None) -> MoveResult:
        """Move to a layout that a user chose. That turns the balancer off."""
        async with self.lock:
            layouts = await self.plan_moves(target, expected_version)
            was_balancing, self._is_balancing, start = self._is_balancing, False, self.layout
            self._balancer.end_evaluation()
            try:
                result = await self._move(layouts, self.budgets)
            except LayershiftError:
                self._is_balancing |= was_balancing and self.layout == start  # nothing changed
                raise
            self._preferred = target
            return result

    async def set_budget(self, shard: int, nbytes: int) -> MoveResult:
        async with self.lock:
            budgets = self.budgets.with_cap(shard, nbytes)
            return await self.move_to_fit(budgets, f"Shard {shard} has a new budget")

    def set_lost(self, shards: frozenset[int]) -> None:
        """Give these shards a budget of zero, and the others theirs back. Hold `lock`."""
        self.budgets = replace(self.budgets, lost=shards)

    async def move_to_fit(self, budgets: Budgets, reason: str) -> MoveResult:
        """Adopt new budgets, and move to the nearest layout that fits them. Hold `lock`.

        Expert caches give way first, so layers move only if they do not fit without one.
        If no layout fits, or the move fails, the old budgets stay.
        """
        if not (target := await self.nearest(budgets)):
            needs = budgets.describe(self._capacity)
            raise ConflictError(f"No layout fits that budget: {needs}. Allow more.")
        result = MoveResult()
        if target != self.layout and not self._loop.is_interrupted:
            layouts = await run_blocking(self._series, target, budgets)
            result = await self._apply(await self._propose(target, reason), layouts, budgets)
        elif not self._loop.is_interrupted:
            await self._fit_caches(budgets)
        self.budgets = budgets
        return result

    async def nearest(self, budgets: Budgets) -> Layout | None:
        """The layout within these budgets that is closest to the preferred one."""
        return await run_blocking(nearest, self._preferred, budgets.memory_limits(self._capacity))

    async def reload(self, target: Layout, reason: str) -> None:
        """Load a layout without copying KV, and end the loop's interruption. Hold `lock`."""
        before = self.layout
        progress = self._progress = MoveProgress(target.boundaries, before.moved_layers(target))

        def on_loaded(shard: int, layer: int) -> None:
            progress.loaded_layers += layer not in before.ranges[shard]

        try:
            async with asyncio.timeout(self.timeout):  # free first: shards may share a memory
                await asyncio.gather(
                    *(s.retain(target.ranges[i]) for i, s in enumerate(self._shards))
                )
            await self._caches.fit(self.budgets, target)
            await load_layers(self._shards, target, on_loaded, self.timeout)
        finally:
            self._progress = None
        async with self._loop.switch_layout(target, self.timeout):
            if target != before:
                await self._propose(target, reason)
                self.version += 1
        self._moved_at = time.monotonic()
        self._balancer.moved()
        self._loop.resume()

    async def run(self) -> None:
        """Follow the devices' load and memory, and let the balancer act. Runs until cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self._tick()
            except LayershiftError as error:
                log.warning("The balancer could not move: %s", error)
            except Exception:
                log.exception("The balancer failed, and is now off.")
                self._is_balancing = False

    async def _tick(self) -> None:
        balancer, profiler = self._balancer, self._profiler
        samples = profiler.samples(self.layout, is_serving=bool(self._loop.load()))
        if self.lock.locked() or self._loop.is_interrupted:
            return  # a move disturbs both timings and readings
        async with self.lock:
            balancer.observe(samples, self._loop.load())
            if time.monotonic() > self._moved_at + 2 * TICK_SECONDS:  # readings lag
                await self._follow_memory()
            has_choice = len(self._shards) > 1
            if not (self._is_balancing and has_choice) or time.monotonic() < self._retry_at:
                return
            if found := await profiler.probe_an_empty_shard(self.layout, self.budgets):
                balancer.estimates.probed(*found)
            costs = await profiler.costs(self.budgets)
            limits = await run_blocking(self.budgets.memory_limits, self._capacity)
            decision = await run_blocking(
                balancer.decide, time.monotonic(), self.layout, costs, limits
            )
            if decision and not self._is_balancing:  # it was switched off meanwhile
                balancer.withdraw(decision)
            elif decision:
                was_preferred = self.layout == self._preferred
                await self._apply(decision, None, self.budgets)
                if was_preferred:
                    self._preferred = self.layout

    async def _follow_memory(self) -> None:
        readings, cached = self._profiler.readings(), self.cache_bytes()
        self.budgets = self.budgets.following(readings, self._capacity, self.layout, cached)
        if await self._caches.follow(self.budgets, self.layout, time.monotonic()):
            self._moved_at = time.monotonic()

    async def _fit_caches(self, budgets: Budgets) -> None:
        before = self.cache_bytes()
        await self._caches.fit(budgets, self.layout)
        if self.cache_bytes() != before:
            self._moved_at = time.monotonic()

    async def _propose(self, target: Layout, reason: str) -> Decision:
        costs = await self._profiler.costs(self.budgets)
        return self._balancer.propose(time.monotonic(), self.layout, target, costs, reason)

    async def _apply(
        self, decision: Decision, layouts: list[Layout] | None, budgets: Budgets
    ) -> MoveResult:
        try:
            result = await self._move(layouts or await self.plan_moves(decision.target), budgets)
        except LayershiftError as error:
            decision.outcome = f"failed: {error}"
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._balancer.moved()
            raise
        log.info("%s Moved to %s.", decision.reason, list(decision.target.boundaries))
        return result

    def _series(self, target: Layout, budgets: Budgets) -> list[Layout]:
        capacity, current = self._capacity, self.layout
        if target == current:
            return []
        if not budgets.fits(capacity, target):
            needs = budgets.describe(capacity, target)
            raise ConflictError(
                f"That layout does not fit: {needs}. Give the full device fewer layers."
            )
        if layouts := series(current, target, partial(budgets.fits_move, capacity)):
            return layouts
        raise ConflictError(
            "That layout fits, but a move briefly needs two copies of a layer, and not even one "
            f"fits: {budgets.describe(capacity, current, target)}. Allow more memory, or lower -c."
        )

    async def _move(self, layouts: list[Layout], budgets: Budgets) -> MoveResult:
        """Move through each layout in turn. After a failure, the last one reached serves on.

        Each move borrows its room from the expert caches.
        """
        start, total, began = self.layout, MoveResult(), time.perf_counter()
        layers = sum(a.moved_layers(b) for a, b in pairwise([start, *layouts]))
        progress = MoveProgress((layouts[-1] if layouts else start).boundaries, layers)
        for target in layouts:
            self._progress = progress
            try:
                await self._caches.make_room(budgets, self.layout, target)
                result = await Migration(self._loop, target, self.timeout, progress).run()
            except LayershiftError:
                await self._fit_caches(self.budgets)
                raise
            finally:
                self._moved_at, self._progress = time.monotonic(), None
            self.version += 1
            self._totals.count += 1
            self._totals.moved_bytes += result.nbytes
            self._totals.pause_ms += 1000 * result.pause_seconds
            self._balancer.moved()
            pause = max(total.pause_seconds, result.pause_seconds)
            total = MoveResult(start.moved_layers(target), total.nbytes + result.nbytes, pause)
        if layouts:
            await self._fit_caches(budgets)
        total = replace(total, seconds=time.perf_counter() - began)
        if layouts:
            self._latest = total
        if total.seconds > TICK_SECONDS:
            self._balancer.move_bytes_per_second = total.nbytes / total.seconds
        self._profiler.samples(self.layout, bool(self._loop.load()))  # discard the disturbed ones
        return total
