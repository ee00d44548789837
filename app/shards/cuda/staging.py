"""Small arrays on their way to and from a card, without waiting for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.state import NO_PAGE
from ...kernels.batch import Batch, Ints
from . import driver

_ALIGNMENT = 4  # integers. Triton would compile anew for an address that is no multiple of 16.


class Staging:
    """Copies on the current stream. It holds their buffers: clear it once the stream is past."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: list[object] = []

    def hold(self, *things: object) -> None:
        self._held += things

    def clear(self) -> None:
        self._held.clear()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        memory = driver.pinned(shape, dtype)
        self.hold(memory)
        return memory

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        staged = self.pinned(array.shape, getattr(torch, array.dtype.name))
        staged.numpy()[...] = array  # torch's own copy would wake its thread pool
        if into is None:
            into = torch.empty(staged.shape, dtype=staged.dtype, device=self._device)
        self.hold(into)
        return into.copy_(staged, non_blocking=True)

    def upload_batch(self, batch: Batch[Ints]) -> Batch[Tensor]:
        return unpack(self.upload(pack(batch)), batch)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """The array is filled only once the stream has got there."""
        self.hold(tensor)
        return self.pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True).numpy()


def _arrays(batch: Batch[Ints]) -> list[Ints]:
    return [getattr(batch, field.name) for field in fields(batch)]


def _offsets(arrays: list[Ints]) -> list[int]:
    return [0, *accumulate(-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in arrays)]


def pack(batch: Batch[Ints]) -> Ints:
    """All of it in one array, for one copy."""
    arrays = _arrays(batch)
    *starts, size = _offsets(arrays)
    packed = np.zeros(size, np.int32)
    for array, start in zip(arrays, starts, strict=True):
        packed[start : start + array.size] = array.reshape(-1)
    return packed


def unpack(packed: Tensor, like: Batch[Ints]) -> Batch[Tensor]:
    arrays = _arrays(like)
    starts = iter(_offsets(arrays))
    return like.map(lambda array: packed.narrow(0, next(starts), array.size).view(array.shape))


def widened(batch: Batch[Ints], pages: int) -> Batch[Ints]:
    """With page tables of at least this length, rounded up so that each starts aligned."""
    pools, spans, width = batch.tables.shape
    tables = np.full((pools, spans, -(-max(width, pages) // 16) * 16), NO_PAGE, np.int32)
    tables[..., :width] = batch.tables
    return replace(batch, tables=tables)
