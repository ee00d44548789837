"""A tensor of a model file, described without its bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol


@dataclass(frozen=True)
class Weight:
    name: str
    type: str  # a key of `TENSOR_TYPES`: "F32", "Q4_K", ...
    shape: tuple[int, ...]  # in NumPy order: a row is the last dimension
    nbytes: int
    part: int = 0  # which file of a split model
    offset: int = 0  # of its first byte in that file
    scale: Weight | None = None  # a factor for the whole matrix, or for each expert

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.rows

    def cut(self, start: int, count: int) -> Weight:
        """Some of its rows, as a matrix of their own."""
        return replace(
            self,
            shape=(count, self.columns),
            nbytes=count * self.row_bytes,
            offset=self.offset + start * self.row_bytes,
        )


def cut_expert(gate: Weight, up: Weight, down: Weight, index: int) -> tuple[Weight, Weight, Weight]:
    """One expert's matrices. `gate` and `up` are one tensor if the file joins them, gate first."""
    _, width, hidden = down.shape
    rows = up.shape[1]
    return (
        gate.cut(index * rows, hidden),
        up.cut((index + 1) * rows - hidden, hidden),
        down.cut(index * width, width),
    )


class WeightReader(Protocol):
    def read_into(self, weight: Weight, out: memoryview) -> None:
        """Fill `out` with the weight's `nbytes` bytes. Safe from any thread; releases the GIL."""
