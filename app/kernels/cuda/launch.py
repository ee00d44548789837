"""Every Triton kernel is launched through `launch`, so that tests can intercept it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Grid = tuple[int, ...]

# Kernels that call `wait_for_inputs`, and so may start while the kernel before them still runs.
DEPENDENT_KERNELS: set[Any] = set()
_MAX_COMPILERS = 8  # threads
_uses_pdl = ContextVar("uses_pdl", default=False)
_only_compiles = ContextVar("only_compiles", default=False)


def launch_now(kernel: Any, grid: Grid, *args: Any, **meta: Any) -> None:
    """Launch on the current stream of the current device."""
    kernel[grid](*args, **meta)


launcher: Callable[..., None] = launch_now  # tests replace it to defer, guard or compile


def launch(kernel: Any, grid: Grid, *args: Any, **meta: Any) -> None:
    meta["enable_fp_fusion"] = True  # so that instruction counts do not follow Triton's default
    if _uses_pdl.get() and kernel in DEPENDENT_KERNELS:
        meta["launch_pdl"] = True
    if _only_compiles.get():
        kernel.warmup(*args, grid=grid, **meta)
    elif all(grid):  # a step may want no logits
        launcher(kernel, grid, *args, **meta)


@contextmanager
def dependent_launch(is_on: bool) -> Iterator[None]:
    """Use programmatic dependent launch (PDL) inside the block. It needs sm_90 or later."""
    token = _uses_pdl.set(is_on)
    try:
        yield
    finally:
        _uses_pdl.reset(token)


@contextmanager
def compile_only(
    select_gpu: Callable[[], object], on_compiled: Callable[[], object]
) -> Iterator[None]:
    """Compile the launches inside the block on several threads, and run none.

    Each thread first calls `select_gpu`, since kernels ask the current GPU what it can do. A
    kernel's errors are ignored, and recur at its first real launch.
    """
    from triton import AsyncCompileMode

    threads = min(_MAX_COMPILERS, os.cpu_count() or 1)
    with (
        ThreadPoolExecutor(threads, initializer=select_gpu) as pool,
        AsyncCompileMode(pool, ignore_errors=True) as mode,
    ):
        token = _only_compiles.set(True)
        try:
            yield
        finally:
            _only_compiles.reset(token)
        for future in mode.raw_futures:
            future.add_done_callback(lambda _: on_compiled())
