"""Weights and state, as the reference kernels are handed them.

An operation's arguments, turned from symbols into what a kernel in torch takes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...core.batch import BatchArrays
from ...core.kv_spec import PAGE_ROWS, Capacity, KVPool, PagedKV, RecurrentState, StateSpec
from ...ir.values import Matrix, Op, Parameter, Stack, Value, Vector, find

TorchBatch: TypeAlias = BatchArrays[Tensor]

_PIECE = 1 << 20  # elements dequantized at a time
_DTYPES = {"f16": torch.float16, "f32": torch.float32, "q8_0": torch.int8}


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
    pool: KVPool
    table: int  # which of the batch's page tables

    def locate(self, batch: TorchBatch, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The page and the line in it of some rows of each token's sequence: [token, n] each."""
        tables = batch.tables[self.table]
        index = (rows // PAGE_ROWS).clamp(0, tables.shape[1] - 1)
        return tables[batch.chunks[:, None], index], rows % PAGE_ROWS

    def narrow(self, x: Tensor) -> Tensor:
        """x in the cache's type, and finite in it."""
        largest = torch.finfo(self.pages.dtype).max
        return x.clamp(-largest, largest).to(self.pages.dtype)


def each_chunk(batch: TorchBatch) -> list[tuple[int, slice, int]]:
    """Its number, its tokens and its first position."""
    starts, positions = batch.starts.tolist(), batch.positions.tolist()
    return [(i, slice(a, starts[i + 1]), positions[a]) for i, a in enumerate(starts[:-1])]


class Arguments:
    """Weights and state are bound once; other operations' results at each call."""

    def __init__(
        self,
        op: Op,
        capacity: Capacity,
        weight: Callable[[Parameter], Any],
        state: Callable[[StateSpec], Tensor],  # [unit, byte]
    ) -> None:
        def bind(argument: Any) -> Any:
            if isinstance(argument, Value) and not argument.width:
                argument = argument.op.arguments["rows"]  # the history that it wrote
            match argument:
                case Vector() | Matrix() | Stack():
                    return weight(argument)
                case PagedKV(pool=pool):
                    dtype = _DTYPES[argument.element_type(capacity.cache_type)]
                    return Paged(state(argument).view(dtype), pool, capacity.pools.index(pool))
                case RecurrentState():
                    return state(argument).view(torch.float32)
            return argument

        self._bound = {name: _each(bind, argument) for name, argument in op.arguments.items()}
        self._open = {name: bound for name, bound in self._bound.items() if any(find(Value, bound))}

    def given(self, rows: Callable[[Value], Tensor]) -> dict[str, Any]:
        def fill(argument: Any) -> Any:
            return rows(argument) if isinstance(argument, Value) else argument

        return self._bound | {name: _each(fill, argument) for name, argument in self._open.items()}


def _each(convert: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(_each(convert, item) for item in argument)
    return convert(argument)
