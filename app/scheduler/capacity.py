"""How large the pools and steps are, for a context."""

from __future__ import annotations

from ..core.layout import Footprint
from ..core.settings import Settings
from ..core.state import PAGE_ROWS, Capacity, Pool, Rows, Slot

_STEP_OUTPUTS = 32  # rows of logits that a step has at least, for scoring prompts
# Checkpoints use whatever running sequences leave. These are there even when all of them run.
_SPARE_WINDOWS, _SPARE_SLOTS = 2, 4


def make_capacity(footprint: Footprint, settings: Settings, context: int, trained: int) -> Capacity:
    pools = tuple(dict.fromkeys(s.pool for _, s in footprint.states if isinstance(s, Rows)))
    step_tokens = min(settings.step_tokens, context)

    def pages(pool: Pool) -> int:
        if pool.window is None:
            return pool.pages(context)
        # Each sequence's window, cut by a page edge at both ends, and what one step adds.
        windows = (settings.parallel + _SPARE_WINDOWS) * (pool.pages(pool.window) + 2)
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
        spare_slots=_SPARE_SLOTS * any(isinstance(state, Slot) for _, state in footprint.states),
    )
