"""Every Triton kernel is launched through `launch`, so that tests can intercept it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Grid = tuple[int, ...]

# Kernels that call `wait_for_inputs`, and so may start while the kernel before them still runs.
DEPENDENT_KERNELS: set[Any] = set()
_uses_pdl = ContextVar("uses_pdl", default=False)


def launch_now(kernel: Any, grid: Grid, *args: Any, **meta: Any) -> None:
    """Launch on the current stream of the current device."""
    kernel[grid](*args, **meta)


launcher: Callable[..., None] = launch_now  # tests replace it to defer, guard or compile


def launch(kernel: Any, grid: Grid, *args: Any, **meta: Any) -> None:
    if _uses_pdl.get() and kernel in DEPENDENT_KERNELS:
        meta["launch_pdl"] = True
    if all(grid):  # a step may want no logits
        launcher(kernel, grid, *args, enable_fp_fusion=True, **meta)


@contextmanager
def dependent_launch(is_on: bool) -> Iterator[None]:
    """Use programmatic dependent launch (PDL) inside the block. It needs sm_90 or later."""
    token = _uses_pdl.set(is_on)
    try:
        yield
    finally:
        _uses_pdl.reset(token)
