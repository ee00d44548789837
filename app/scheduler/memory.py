"""What fits: the size of the pools, and whether a layout stays within each device's budget."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..core.devices import Device
from ..core.layout import Footprint, Layout
from ..core.settings import Settings
from ..core.sizes import show_size
from ..core.state import PAGE_ROWS, Capacity, Pool, Rows

_STEP_OUTPUTS = 32  # rows of logits that a step has at least, for scoring prompts


def make_capacity(footprint: Footprint, settings: Settings, context: int, trained: int) -> Capacity:
    pools = tuple(dict.fromkeys(s.pool for _, s in footprint.states if isinstance(s, Rows)))
    step_tokens = min(settings.step_tokens, context)

    def pages(pool: Pool) -> int:
        if pool.window is None:
            return pool.pages(context)
        # Each sequence's window, cut by a page edge at both ends, and what one step adds.
        windows = settings.parallel * (pool.pages(pool.window) + 2)
        return min(pool.pages(context), windows + step_tokens // PAGE_ROWS)

    return Capacity(
        pools,
        pages=tuple(pages(pool) + 1 for pool in pools),
        sequences=settings.parallel,
        context=context,
        sequence_tokens=min(context, trained),
        step_tokens=step_tokens,
        step_outputs=min(step_tokens, max(settings.parallel, _STEP_OUTPUTS)),
        cache_type=settings.cache_type,
    )


@dataclass(frozen=True)
class Budgets:
    footprint: Footprint
    devices: Sequence[Device]  # of each shard
    limits: Mapping[str, int]  # by memory

    def needs(self, capacity: Capacity, *layouts: Layout) -> Counter[str]:
        """With two layouts, the peak of a move from one to the other."""
        needs: Counter[str] = Counter()
        for shard, device in enumerate(self.devices):
            layers = {layer for layout in layouts for layer in layout.ranges[shard]}
            needs[device.memory] += self.footprint.total_bytes(layers, capacity)
        return needs

    def shortfall(self, capacity: Capacity, *layouts: Layout) -> str | None:
        needs = self.needs(capacity, *layouts)
        short = [memory for memory, need in needs.items() if need > self.limits[memory]]
        said = (
            f"{m} needs {show_size(needs[m])} and has {show_size(self.limits[m])}" for m in short
        )
        return "; ".join(said) or None

    def largest_context(self, layout: Layout, sized: Callable[[int], Capacity], most: int) -> int:
        """0 if not even the weights fit."""
        contexts = range(1, most + 1)
        return bisect_left(contexts, True, key=lambda c: bool(self.shortfall(sized(c), layout)))
