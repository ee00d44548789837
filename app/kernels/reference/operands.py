"""Weights and state, as the reference kernels are handed them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from ...core.state import PAGE_ROWS, Pool
from ..batch import Batch

TorchBatch: TypeAlias = Batch[Tensor]

_PIECE = 1 << 20  # elements dequantized at a time


@dataclass(frozen=True)
class Table:
    """A matrix that stays quantized, and gives up rows as float32 on request."""

    rows: int
    columns: int
    look_up: Callable[[Tensor], Tensor]
    row_by_row: bool = False  # slower, but a token's bits do not depend on the batch

    def times(self, x: Tensor) -> Tensor:
        pieces = []
        for rows in torch.arange(self.rows, device=x.device).split(max(1, _PIECE // self.columns)):
            weights = self.look_up(rows)
            if self.row_by_row:
                weights = weights.clone()  # BLAS sums in an order that follows alignment
                pieces.append(torch.stack([weights @ row.clone() for row in x]))
            else:
                pieces.append(x @ weights.T)
        return torch.cat(pieces, 1)


@dataclass(frozen=True)
class Arriving:
    """A stack whose wanted experts come one by one, in any order. Each lasts until the next."""

    count: int
    experts: Iterable[tuple[int, Sequence[Table]]]

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Paged:
    """A layer's `Rows`."""

    pages: Tensor  # [page, element], in the cache's type; int8 pages hold their scales too
    pool: Pool
    table: int  # which of the batch's page tables

    def locate(self, batch: TorchBatch, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The page and the line in it of some rows of each token's sequence: [token, n] each."""
        tables = batch.tables[self.table]
        index = (rows // PAGE_ROWS).clamp(0, tables.shape[1] - 1)
        return tables[batch.spans[:, None], index], rows % PAGE_ROWS

    def narrow(self, x: Tensor) -> Tensor:
        """x in the cache's type, and finite in it."""
        largest = torch.finfo(self.pages.dtype).max
        return x.clamp(-largest, largest).to(self.pages.dtype)


def each_span(batch: TorchBatch) -> list[tuple[int, slice, int]]:
    """Its number, its tokens and its first position."""
    starts, positions = batch.starts.tolist(), batch.positions.tolist()
    return [(i, slice(a, starts[i + 1]), positions[a]) for i, a in enumerate(starts[:-1])]
