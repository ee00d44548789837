"""Every Triton kernel is launched through `launch`, so that tests can intercept it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Grid = tuple[int, ...]

# A step of one sequence at each of these lengths, with as many outputs, loads every variant.
WARM_UP_TOKENS = (1, 8, 40, 129)


def launch_now(kernel: Any, grid: Grid, *args: Any, **meta: Any) -> None:
    """Launch on the current stream of the current device."""
    kernel[grid](*args, **meta)


launcher: Callable[..., None] = launch_now  # tests replace it to defer, guard or compile


def launch(kernel: Any, grid: Grid, *args: Any, **meta: Any) -> None:
    if all(grid):  # a step may want no logits
        launcher(kernel, grid, *args, **meta)
