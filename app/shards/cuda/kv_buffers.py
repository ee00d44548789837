"""Resizing a GPU's KV buffers, and moving pages within them.

Everything here blocks, and needs `stream` to be current and no batch to be running.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...core.errors import ShardLostError
from ...core.kv_spec import StateSpec
from ...kernels.dequantize import Bytes
from ..backend import BufferMoves
from . import memory, runtime
from .memory import Staging


def copy(stream: runtime.Stream, moves: Sequence[BufferMoves]) -> None:
    """Copy units within their buffers.

    A pool shrinks when memory is short, so this allocates nothing: each run of consecutive units
    is one copy.
    """
    for buffer, units in moves:
        sources, targets = np.array(list(units.items())).T
        if max(sources.max(), targets.max()) >= len(buffer):
            raise IndexError(f"A state has {len(buffer)} units, and others were asked for.")
        breaks = np.flatnonzero((np.diff(sources) != 1) | (np.diff(targets) != 1)) + 1
        starts = [0, *breaks.tolist()]
        for start, end in zip(starts, [*starts[1:], len(units)], strict=True):
            source = buffer.narrow(0, int(sources[start]), end - start)
            buffer.narrow(0, int(targets[start]), end - start).copy_(source)


def reallocate(
    stream: runtime.Stream, states: dict[StateSpec, Tensor], state: StateSpec, units: int, kept: int
) -> None:
    """Replace a state's buffer, to which `states` has the only reference, by one of `units`.

    The first `kept` units keep their contents. If the GPU has no room for both buffers, they wait
    in host memory while the old one is freed.
    """
    before, unit_bytes = states[state].shape
    if units == before:
        return None
    if (new := _try_allocate(stream, units, unit_bytes)) is not None:
        new[:kept].copy_(states[state][:kept])
        stream.record().synchronize()
        states[state] = new
        return runtime.release_cached_memory()
    if (units - before) * unit_bytes > runtime.free_bytes(stream.gpu):
        raise MemoryError(f"cuda:{stream.gpu} is full")
    parts = _download(stream, states[state][:kept])
    del states[state]
    runtime.release_cached_memory()
    for size in (units, before):
        if (new := _try_allocate(stream, size, unit_bytes)) is not None:
            _upload(stream, parts, new)
            states[state] = new
            if size != units:
                raise MemoryError(f"cuda:{stream.gpu} is full")
            return None
    raise ShardLostError(f"Another program took the memory of cuda:{stream.gpu}'s KV cache.")


def _try_allocate(stream: runtime.Stream, units: int, unit_bytes: int) -> Tensor | None:
    try:
        with runtime.translate_errors(stream.gpu):
            return memory.allocate(stream, units, unit_bytes)
    except MemoryError:
        return None


def _download(stream: runtime.Stream, units: Tensor) -> list[Bytes]:
    """Copy to plain host memory, in parts, so that little is pinned."""
    parts, at_once = [], max(1, memory.CHUNK_BYTES // units.shape[1])
    for start in range(0, len(units), at_once):
        staging = Staging(stream.device)
        part = staging.download(units[start : start + at_once])
        stream.record().synchronize()
        parts.append(part.copy())
        staging.clear()
    return parts


def _upload(stream: runtime.Stream, parts: list[Bytes], buffer: Tensor) -> None:
    start = 0
    for part in parts:
        staging = Staging(stream.device)
        staging.upload(part, into=buffer[start : start + len(part)])
        stream.record().synchronize()
        start += len(part)
