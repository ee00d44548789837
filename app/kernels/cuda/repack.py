"""`formats.pack` for one expert, done by the card: a step cannot wait for the host to do it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from ...core.weights import Weight
from ..parameters import Stack
from .formats import PANEL, QUANTIZED
from .weights import expert_layout


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, data: Tensor) -> Tensor:
        return data.as_strided(self.shape, self.strides, data.storage_offset() + self.offset)


def repack(stack: Stack, plain: Tensor, into: Tensor) -> None:
    """Both are flat bytes. The rows that pad a panel are left as they are."""
    for source, target in _copies(stack):
        target.of(into).copy_(source.of(plain))


@lru_cache(maxsize=1024)
def _copies(stack: Stack) -> list[tuple[_View, _View]]:
    copies, start = [], 0
    for weight, offset in zip(*expert_layout(stack), strict=True):
        copies += list(_matrix_copies(weight, start, offset))
        start += weight.nbytes
    return copies


def _matrix_copies(weight: Weight, source: int, target: int) -> Iterator[tuple[_View, _View]]:
    if weight.type not in QUANTIZED:
        yield _View((weight.nbytes,), (1,), source), _View((weight.nbytes,), (1,), target)
        return
    format, panel = QUANTIZED[weight.type], PANEL * weight.row_bytes
    blocks, (whole, rest) = weight.columns // format.columns, divmod(weight.rows, PANEL)
    for at, panels, rows in (0, whole, PANEL), (whole * panel, 1, rest):
        for start, stop, size in format.fields() if panels and rows else ():
            shape = panels, blocks, (stop - start) // size, rows, size
            in_file = panel, format.nbytes, size, weight.row_bytes, 1
            on_card = panel, format.nbytes * PANEL, size * PANEL, size, 1
            yield (
                _View(shape, in_file, source + at + start),
                _View(shape, on_card, target + at + start * PANEL),
            )
