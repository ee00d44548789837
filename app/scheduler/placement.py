"""Where layers should go. These functions are pure."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ..core.layout import Layout
from ..core.speed import Load
from .costs import Costs, Table, steps_in_flight
from .search import Room, least_max, least_sum

ONE_STREAM = Load()
MANY_STREAMS = Load(64, 64, 64)

_NEAR = 1.04  # cycles this close count as equal


def place(costs: Costs, room: Room, traffic: Load, barred: Table | float = 0) -> Layout | None:
    """The layout that serves this traffic fastest, or None if none fits.

    The candidates are the least sum of stages, and the least maximum on the two, three, ... fastest
    shards. Among near equals the most spread out wins, so that equal devices split evenly.
    """
    alone = costs.table(traffic) + barred
    if not (quickest := least_sum(alone, room)):
        return None
    whole = [
        costs.layer_seconds(shard, traffic).sum() + costs.link_seconds(shard, traffic).max()
        for shard in range(len(alone))
    ]
    by_speed = np.argsort(whole, kind="stable")
    holds_layers = ~np.eye(alone.shape[1], dtype=bool)
    candidates = []
    for depth in range(len(alone), 1, -1):
        table = costs.table(traffic.shared(steps_in_flight(depth, traffic))) + barred
        table[by_speed[depth:]] += np.where(holds_layers, np.inf, 0)
        if balanced := least_max(table, room):
            candidates.append(balanced)
    cycles = {
        layout: costs.cycle(layout, traffic, hops=False) for layout in (*candidates, quickest)
    }
    return next(layout for layout, cycle in cycles.items() if cycle <= _NEAR * min(cycles.values()))


def nearest(wanted: Layout, room: Room) -> Layout | None:
    """The layout that fits with the fewest layers away from where `wanted` has them."""
    edges = np.arange(len(room.sizes), dtype=np.float64)
    strays = [edges - np.clip(edges, layers.start, layers.stop) for layers in wanted.ranges]
    return least_sum(np.stack([before - before[:, None] for before in strays]), room)


def series(start: Layout, target: Layout, fits: Callable[[Layout, Layout], bool]) -> list[Layout]:
    """Layouts that lead to `target`, such that each move `fits`. Empty if there is no way.

    A move holds two copies of the layers that it moves, so a full device takes a few at a time,
    and only after it has passed its own on.
    """
    layouts = [start]
    while (now := layouts[-1]) != target:
        if not (step := next((s for s in _steps(now, target) if fits(now, s)), None)):
            return []
        layouts.append(step)
    return layouts[1:]


def _steps(now: Layout, target: Layout) -> Iterator[Layout]:
    """The whole way first; then one boundary, pushing along any that it passes, ever less far."""
    yield target
    gaps = [goal - end for end, goal in zip(now.boundaries, target.boundaries, strict=True)]
    for distance in range(max(map(abs, gaps)), 0, -1):
        for index, gap in enumerate(gaps):
            if abs(gap) >= distance:
                end = now.boundaries[index] + (distance if gap > 0 else -distance)
                before = (min(other, end) for other in now.boundaries[:index])
                after = (max(other, end) for other in now.boundaries[index + 1 :])
                yield Layout((*before, end, *after))
