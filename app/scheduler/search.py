"""The best layout for a table of stage costs, exactly. Infinity marks a stage that is ruled out."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.layout import Layout
from .costs import Table


@dataclass(frozen=True)
class Limit:
    """Some shards may use this many bytes together."""

    name: str
    shards: frozenset[int]
    nbytes: int


@dataclass(frozen=True)
class Room:
    sizes: Table  # [start, end]: the bytes of a shard with those layers
    limits: Sequence[Limit]

    def allowed(self, costs: Table) -> Table:
        """The costs of the stages that fit, each taken on its own."""
        costs = np.where(np.tri(len(self.sizes), k=-1, dtype=bool), np.inf, costs)
        for limit in self.limits:
            for shard in limit.shards:
                costs[shard, self.sizes > max(0, limit.nbytes)] = np.inf
        return costs

    def exceeded(self, layout: Layout) -> Limit | None:
        sizes = [self.sizes[layers.start, layers.stop] for layers in layout.ranges]
        over = (
            x for x in self.limits if sum(sizes[shard] for shard in x.shards) > max(0, x.nbytes)
        )
        return next(over, None)

    def shared(self) -> list[Limit]:
        """The limits that stages which fit on their own may still exceed together."""
        whole = self.sizes[0, -1]
        return [x for x in self.limits if len(x.shards) > 1 and x.nbytes < whole * len(x.shards)]


def least_sum(costs: Table, room: Room) -> Layout | None:
    """A best-first search. The least cost of the rest, were no limit shared, leads it straight to
    the answer unless a shared limit gets in the way."""
    costs, shared = room.allowed(costs), room.shared()
    rest = _best_rests(costs, np.add)
    # The bound, minus the shards placed (deepest first), their ends, their cost, bytes by limit.
    queue: list[tuple[float, int, tuple[int, ...], float, tuple[float, ...]]]
    queue = [(rest[0][0], 0, (), 0.0, (0.0,) * len(shared))]
    reached: dict[tuple[int, int], list[tuple[float, ...]]] = {}
    while queue:
        _, _, ends, cost, used = heapq.heappop(queue)
        shard, start = len(ends), ends[-1] if ends else 0
        if shard == len(costs):
            return Layout(ends)
        earlier = reached.setdefault((shard, start), [])
        if any(all(map(float.__le__, other, used)) for other in earlier):
            continue  # got here before, at no more cost and with no more memory
        earlier.append(used)
        bounds = cost + costs[shard, start] + rest[shard + 1]
        for end in np.flatnonzero(bounds < np.inf).tolist():
            size = float(room.sizes[start, end])
            more = tuple(u + size * (shard in x.shards) for u, x in zip(used, shared, strict=True))
            if all(u <= max(0, x.nbytes) for u, x in zip(more, shared, strict=True)):
                step = cost + costs[shard, start, end]
                heapq.heappush(
                    queue, (round(bounds[end], 12), -shard - 1, (*ends, end), step, more)
                )
    return None


def least_max(costs: Table, room: Room) -> Layout | None:
    """The least slowest stage; among those, the least sum, and then the most even."""
    costs = room.allowed(costs)

    def within(ceiling: float) -> Layout | None:
        return least_sum(
            np.where(costs <= ceiling, costs + 1e-3 * costs**2 / ceiling, np.inf), room
        )

    floor = _best_rests(costs, np.maximum)[0][0]
    if floor == np.inf:
        return None
    if layout := within(floor):
        return layout
    ceilings = np.unique(costs[(costs > floor) & (costs < np.inf)])  # a shared limit forbade it
    index = bisect_left(ceilings, True, key=lambda ceiling: within(ceiling) is not None)
    return within(ceilings[index]) if index < len(ceilings) else None


def _best_rests(costs: Table, combine: np.ufunc) -> list[Table]:
    """[shard][start]: the best that the remaining shards can do with the remaining layers."""
    rests = [np.append(np.full(costs.shape[1] - 1, np.inf), 0)]
    for table in costs[::-1]:
        rests.insert(0, combine(table, rests[0]).min(axis=1))
    return rests
