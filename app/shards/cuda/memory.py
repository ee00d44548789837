"""Copies between host and GPU: weights, KV cache, and a batch's small arrays.

`Staging` never waits for the GPU. `Uploader`, `read` and `write` block, so they run in a thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from itertools import accumulate, cycle, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.batch import BatchArrays, Ints
from ...core.kv_spec import NO_PAGE
from ...core.weights import WeightReader
from ...ir.graph import Bundle
from ...kernels.cuda import weights
from ...kernels.dequantize import Bytes
from ..backend import BufferUnits
from . import runtime

CHUNK_BYTES = 16 << 20  # a power of two, as torch rounds pinned sizes up to one
_TIMED_COPIES = 8
_ALIGNMENT = 4  # in int32s; Triton recompiles for an address that is not a multiple of 16


class Staging:
    """Async copies on the current stream. It holds their buffers: clear it once they have ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: list[object] = []

    def hold(self, *objects: object) -> None:
        self._held += objects

    def clear(self) -> None:
        self._held.clear()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        memory = runtime.pinned(shape, dtype)
        self.hold(memory)
        return memory

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        staged = self.pinned(array.shape, _torch_type(array.dtype))
        staged.numpy()[...] = array  # torch's own copy would wake its thread pool
        if into is None:
            into = torch.empty(staged.shape, dtype=staged.dtype, device=self._device)
        self.hold(into)
        return into.copy_(staged, non_blocking=True)

    def upload_batch(self, arrays: BatchArrays[Ints]) -> BatchArrays[Tensor]:
        return unpack(self.upload(pack(arrays)), arrays)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """Start a copy to the host. The array is valid only once the stream has run it."""
        self.hold(tensor)
        return self.pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True).numpy()


class Uploader:
    """Uploads through two pinned chunks: the host fills one while the GPU reads the other.

    It serves one thread, whose current stream must be `stream`.
    """

    def __init__(self, stream: runtime.Stream) -> None:
        self.stream = stream
        chunks = [runtime.pinned([CHUNK_BYTES], torch.uint8) for _ in range(2)]
        self._chunks = cycle(enumerate(chunks))
        self._in_use: dict[int, runtime.Event] = {}

    def upload(self, bundle: Bundle, reader: WeightReader) -> Tensor:
        """Upload a bundle into one allocation, since only whole ones return to the driver."""
        memory = self._empty(weights.bundle_bytes(bundle))
        for piece in weights.pieces(bundle, memory.data_ptr(), CHUNK_BYTES):
            self._send(partial(piece.fill, reader), memory.narrow(0, piece.offset, piece.nbytes))
        return memory

    def upload_bytes(self, data: memoryview) -> Tensor:
        """Upload bytes. The caller may reuse `data` once this returns."""
        source, memory = np.frombuffer(data, np.uint8), self._empty(len(data))
        for start in range(0, len(source), CHUNK_BYTES):
            piece = source[start : start + CHUNK_BYTES]
            self._send(partial(np.copyto, src=piece), memory.narrow(0, start, len(piece)))
        return memory

    def _empty(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.stream.device)

    def _send(self, fill: Callable[[Bytes], None], into: Tensor) -> None:
        index, chunk = next(self._chunks)
        if index in self._in_use:
            self._in_use[index].synchronize()
        filled = chunk[: len(into)]
        fill(filled.numpy())
        into.copy_(filled, non_blocking=True)
        self._in_use[index] = self.stream.record()


def allocate(stream: runtime.Stream, units: int, unit_bytes: int) -> Tensor:
    """Allocate zeroed state. Attention masks rows by multiplying by zero, which keeps a NaN."""
    return torch.zeros((units, unit_bytes), dtype=torch.uint8, device=stream.device)


def upload_speed(stream: runtime.Stream, nbytes: int) -> float:
    """Time copies from pinned memory, in bytes a second. The first also wakes the link."""
    source = runtime.pinned([min(nbytes, CHUNK_BYTES)], torch.uint8)
    target = torch.empty(len(source), dtype=torch.uint8, device=stream.device)
    events = [stream.record(timed=True)]
    for _ in range(_TIMED_COPIES):
        target.copy_(source, non_blocking=True)
        events.append(stream.record(timed=True))
    events[-1].synchronize()
    return len(source) * 1000 / max(1e-6, min(a.elapsed_time(b) for a, b in pairwise(events)))


def read(stream: runtime.Stream, wanted: Sequence[BufferUnits]) -> list[memoryview]:
    staging = Staging(stream.device)
    parts = [
        staging.download(buffer.index_select(0, units))
        for buffer, units in _indexed(wanted, staging)
    ]
    stream.record().synchronize()
    return [part.flatten().data for part in parts]  # copies, so that no pinned memory gets away


def write(
    stream: runtime.Stream, wanted: Sequence[BufferUnits], data: Sequence[memoryview]
) -> None:
    staging = Staging(stream.device)
    for (buffer, units), part in zip(_indexed(wanted, staging), data, strict=True):
        rows = np.frombuffer(part, np.uint8).reshape(len(units), buffer.shape[1])
        buffer.index_copy_(0, units, staging.upload(rows))
    stream.record().synchronize()


def pack(arrays: BatchArrays[Ints]) -> Ints:
    """Join a batch's arrays, so that one copy uploads them all."""
    parts = _arrays(arrays)
    *starts, size = _offsets(parts)
    packed = np.zeros(size, np.int32)
    for part, start in zip(parts, starts, strict=True):
        packed[start : start + part.size] = part.reshape(-1)
    return packed


def unpack(packed: Tensor, like: BatchArrays[Ints]) -> BatchArrays[Tensor]:
    arrays = _arrays(like)
    starts = iter(_offsets(arrays))
    return like.map(lambda array: packed.narrow(0, next(starts), array.size).view(array.shape))


def pad_block_tables(arrays: BatchArrays[Ints], pages: int) -> BatchArrays[Ints]:
    """Pad the block tables to at least `pages`, rounded up so that each starts aligned."""
    pools, chunks, width = arrays.tables.shape
    tables = np.full((pools, chunks, -(-max(width, pages) // 16) * 16), NO_PAGE, np.int32)
    tables[..., :width] = arrays.tables
    return replace(arrays, tables=tables)


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    """It is cached, since NumPy takes microseconds to name a type."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _indexed(wanted: Sequence[BufferUnits], staging: Staging) -> list[tuple[Tensor, Tensor]]:
    """Upload the indices. They are checked first: on the GPU, a bad one would end the process."""
    for buffer, units in wanted:
        if not all(0 <= unit < len(buffer) for unit in units):
            raise IndexError(f"A state has {len(buffer)} units, and others were asked for.")
    flat = staging.upload(np.array([unit for _, units in wanted for unit in units], np.int64))
    ends = accumulate(len(units) for _, units in wanted)
    return [(b, flat[end - len(units) : end]) for (b, units), end in zip(wanted, ends, strict=True)]


def _arrays(arrays: BatchArrays[Ints]) -> list[Ints]:
    return [getattr(arrays, field.name) for field in fields(arrays)]


def _offsets(arrays: list[Ints]) -> list[int]:
    return [0, *accumulate(-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
