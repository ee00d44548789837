"""Tiles of a matrix of any type, as floats.

`FORMAT` is a type's name, then the columns, bytes and gap of its blocks: see `format_of`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...core.tensor_types import TENSOR_TYPES
from .decode import decode, first_column
from .fields import PANEL, e4m3, spread
from .formats import QUANTIZED


def format_of(type: str) -> tuple[str, int, int, int]:
    if format := QUANTIZED.get(type):
        return type, format.columns, format.nbytes, format.gap
    return type, 1, TENSOR_TYPES[type].nbytes, 16


@triton.jit
def block_of(
    matrix: tl.tensor, panel: tl.tensor, part: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    number = panel.to(tl.int64) * (columns // FORMAT[1]) + part // (FORMAT[1] // 32)
    return matrix + number * (FORMAT[2] * PANEL)


@triton.jit
def tile_columns(start: tl.tensor, COLUMNS: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Which columns a tile holds. They come part by part, so not always in order."""
    index = tl.arange(0, COLUMNS)
    if FORMAT[3] == 16:
        column = start + index
    else:
        column = first_column(start // 32 + index // 32, index // 16 % 2, FORMAT[3]) + index % 16
        column = tl.max_contiguous(tl.multiple_of(column, 16), 16)
    return column


@triton.jit
def tile(
    matrix: tl.tensor,
    codebook: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """[row, COLUMNS]. What lies beyond the matrix's edges is arbitrary, but made of its weights."""
    if FORMAT[1] == 1:
        column = start + tl.arange(0, COLUMNS)[None, :]
        at = tl.minimum(row, rows - 1).to(tl.int64)[:, None] * columns + column
        if FORMAT[0] == "F32":
            weights = tl.load(matrix.to(tl.pointer_type(tl.float32)) + at, column < columns, 0)
        elif FORMAT[0] == "F16":
            weights = tl.load(matrix.to(tl.pointer_type(tl.float16)) + at, column < columns, 0)
        elif FORMAT[0] == "F8_E4M3":
            weights = e4m3(tl.load(matrix + at, column < columns, 0).to(tl.uint32))
        else:
            high = tl.load(matrix.to(tl.pointer_type(tl.uint16)) + at, column < columns, 0)
            weights = (high.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        part = tl.minimum(start // 32 + tl.arange(0, COLUMNS // 32), columns // 32 - 1)[:, None]
        panel, lane = tl.minimum(row // PANEL, (rows - 1) // PANEL)[None, :], (row % PANEL)[None, :]
        block = block_of(matrix, panel, part, columns, FORMAT)
        part %= FORMAT[1] // 32
        first = _run(block, lane, part, codebook, 0, FORMAT)
        runs = tl.join(first, _run(block, lane, part, codebook, 1, FORMAT))
        weights = runs.permute(1, 0, 4, 2, 3).reshape(row.shape[0], COLUMNS)
    return weights


@triton.jit
def _run(
    block: tl.tensor,
    lane: tl.tensor,
    part: tl.tensor,
    codebook: tl.tensor,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    codes, scale, min = decode(block, lane, part, codebook, RUN, FORMAT)
    tiny, factors = spread(codes)
    scale = (scale * 2.0**69).reshape(codes.shape[0], codes.shape[1], 1, 1)
    return tiny * factors * scale - min.reshape(codes.shape[0], codes.shape[1], 1, 1)
