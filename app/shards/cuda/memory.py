"""Weights and state, onto a card and off it. These block, so each runs in a thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, cycle

import numpy as np
import torch
from torch import Tensor

from ...core.weights import WeightReader
from ...kernels.cuda import weights
from ...kernels.dequantize import Bytes
from ...kernels.graph import Bundle
from ..lane import BufferUnits
from . import driver
from .staging import Staging

CHUNK_BYTES = 16 << 20  # a power of two, as torch rounds pinned sizes up to one


class Uploader:
    """Two pinned chunks take turns: one is filled while the card reads the other.

    It serves one thread, whose current stream must be `stream`.
    """

    def __init__(self, stream: driver.Stream) -> None:
        self.stream = stream
        chunks = [driver.pinned([CHUNK_BYTES], torch.uint8) for _ in range(2)]
        self._turns = cycle(enumerate(chunks))
        self._in_use: dict[int, driver.Event] = {}

    def upload(self, bundle: Bundle, reader: WeightReader) -> Tensor:
        """In one allocation, as only whole ones can go back to the driver."""
        memory = self._empty(weights.bundle_bytes(bundle))
        for piece in weights.pieces(bundle, memory.data_ptr(), CHUNK_BYTES):
            self._send(partial(piece.fill, reader), memory.narrow(0, piece.offset, piece.nbytes))
        return memory

    def upload_bytes(self, data: memoryview) -> Tensor:
        """`data` has been read when this returns."""
        source, memory = np.frombuffer(data, np.uint8), self._empty(len(data))
        for start in range(0, len(source), CHUNK_BYTES):
            piece = source[start : start + CHUNK_BYTES]
            self._send(partial(np.copyto, src=piece), memory.narrow(0, start, len(piece)))
        return memory

    def _empty(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.stream.device)

    def _send(self, fill: Callable[[Bytes], None], into: Tensor) -> None:
        turn, chunk = next(self._turns)
        if turn in self._in_use:
            self._in_use[turn].synchronize()
        filled = chunk[: len(into)]
        fill(filled.numpy())
        into.copy_(filled, non_blocking=True)
        self._in_use[turn] = self.stream.mark()


def allocate(stream: driver.Stream, units: int, unit_bytes: int) -> Tensor:
    """Zeroed: attention multiplies rows that it masks by zero, which does not get rid of a NaN."""
    return torch.zeros((units, unit_bytes), dtype=torch.uint8, device=stream.device)


def read(stream: driver.Stream, wanted: Sequence[BufferUnits]) -> list[memoryview]:
    staging = Staging(stream.device)
    parts = [
        staging.download(buffer.index_select(0, units))
        for buffer, units in _indexed(wanted, staging)
    ]
    stream.mark().synchronize()
    return [part.flatten().data for part in parts]  # copies, so that no pinned memory gets away


def write(stream: driver.Stream, wanted: Sequence[BufferUnits], data: Sequence[memoryview]) -> None:
    staging = Staging(stream.device)
    for (buffer, units), part in zip(_indexed(wanted, staging), data, strict=True):
        rows = np.frombuffer(part, np.uint8).reshape(len(units), buffer.shape[1])
        buffer.index_copy_(0, units, staging.upload(rows))
    stream.mark().synchronize()


def _indexed(wanted: Sequence[BufferUnits], staging: Staging) -> list[tuple[Tensor, Tensor]]:
    """Checked here, because on the card an index out of range would end the process."""
    for buffer, units in wanted:
        if not all(0 <= unit < len(buffer) for unit in units):
            raise IndexError(f"A state has {len(buffer)} units, and others were asked for.")
    flat = staging.upload(np.array([unit for _, units in wanted for unit in units], np.int64))
    ends = accumulate(len(units) for _, units in wanted)
    return [(b, flat[end - len(units) : end]) for (b, units), end in zip(wanted, ends, strict=True)]
