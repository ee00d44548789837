"""Rows of a matrix, as float32."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.weights import Weight
from ..reference.operands import Table, TorchBatch
from .codebooks import codebook_on
from .functions import kernel, program
from .launch import launch
from .tiles import format_of, tile, tile_columns

_COLUMNS = 1024


def embed(batch: TorchBatch, table: Table) -> Tensor:
    return table.look_up(batch.tokens)


def look_up(weight: Weight, data: Tensor, rows: Tensor) -> Tensor:
    out = torch.empty(len(rows), weight.columns, dtype=torch.float32, device=data.device)
    grid = len(rows), triton.cdiv(weight.columns, _COLUMNS)
    shape = weight.rows, weight.columns, _COLUMNS, format_of(weight.type)
    codebook = codebook_on(data.device, weight.type)
    launch(_look_up, grid, out, data, codebook, rows.contiguous(), *shape, num_warps=1)
    return out


@kernel
def _look_up(
    out: tl.tensor,
    matrix: tl.tensor,
    codebook: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    token, start = program(0), tl.program_id(1) * COLUMNS
    row = tl.load(ids + token + tl.arange(0, 1))
    weights = tile(matrix, codebook, row, rows, start, columns, COLUMNS, FORMAT).to(tl.float32)
    column = tile_columns(start, COLUMNS, FORMAT)[None, :]
    tl.store(out + token * columns + column, weights, column < columns)
