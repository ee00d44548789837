"""Histories of plain rows, and compressing a group of tokens into one such row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import Paged, TorchBatch
from .functions import INF, kernel, program
from .launch import launch
from .rope import PAGE_ROWS

_BLOCK = tl.constexpr(128)


def append(batch: TorchBatch, x: Tensor, rows: Paged) -> None:
    (tokens, width), table = x.shape, batch.tables[rows.table]
    launch(
        _append, (tokens, triton.cdiv(width, _BLOCK.value)), x, x.stride(0), width, rows.pages,
        table, table.stride(0), batch.spans, batch.positions, rows.pool.stride,
        torch.finfo(rows.pages.dtype).max,
    )  # fmt: skip


def compress(batch: TorchBatch, history: Paged, bias: Tensor, ratio: int, overlap: bool) -> Tensor:
    tokens, size = len(batch.positions), len(bias) // ratio // (1 + overlap)
    out, table = bias.new_empty(tokens, size), batch.tables[history.table]
    launch(
        _compress, (tokens, triton.cdiv(size, _BLOCK.value)), out, history.pages, bias, table,
        table.stride(0), batch.spans, batch.positions, size, ratio, 1 + overlap,
    )  # fmt: skip
    return out


@triton.jit
def row_address(pages: tl.tensor, table: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Where some rows of a sequence start, given its own page table. The rows must exist."""
    page = tl.load(table + row // PAGE_ROWS).to(tl.int64)
    return pages + (page * PAGE_ROWS + row % PAGE_ROWS) * width


@kernel
def _append(
    x: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    STRIDE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    token, column = program(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    end = tl.load(positions + token) + 1
    if end % STRIDE == 0:
        table += tl.load(spans + token) * table_width
        values = tl.load(x + token * stride + column, column < width)
        values = tl.clamp(values, -LARGEST, LARGEST, tl.PropagateNan.ALL)
        at = row_address(pages, table, end // STRIDE - 1, width) + column
        tl.store(at, values.to(pages.dtype.element_ty), column < width)


@kernel
def _compress(
    out: tl.tensor,
    pages: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A running softmax over the tokens of one or two groups, for each column."""
    WIDTH: tl.constexpr = GROUPS * SIZE
    token, column = program(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    end, inside = tl.load(positions + token) + 1, column < SIZE
    table += tl.load(spans + token) * table_width
    largest = tl.full((_BLOCK,), -INF, tl.float32)
    mass, total = tl.full((_BLOCK,), 1, tl.float32), tl.zeros((_BLOCK,), tl.float32)
    for back in range(tl.where(end % RATIO == 0, tl.minimum(GROUPS * RATIO, end), 0)):
        position = end - 1 - back
        own = column + tl.where(position >= end - RATIO, WIDTH - SIZE, 0)
        values = row_address(pages, table, position, 2 * WIDTH) + own
        gate = tl.load(values + WIDTH, inside, 0)
        gate += tl.load(bias + position % RATIO * WIDTH + own, inside, 0)
        before, largest = largest, tl.maximum(largest, gate)
        fading, weight = tl.exp(before - largest), tl.exp(gate - largest)
        mass, total = mass * fading + weight, total * fading + weight * tl.load(values, inside)
    tl.store(out + token * SIZE + column, total / mass, inside)
