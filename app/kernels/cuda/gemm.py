"""A tile of a matrix times a tile of tokens, on tensor cores, summed in float32."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .functions import half_unit, has_tensor_cores, kernel, program
from .launch import launch
from .tiles import format_of, tile, tile_columns


class Tiling(NamedTuple):
    rows: int
    tokens: int
    columns: int
    warps: int
    programs: int  # that fill a large card

    def settings(self, type: str) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "TOKENS": self.tokens,
            "COLUMNS": self.columns,
            "FORMAT": format_of(type),
            "num_warps": self.warps,
            "num_stages": 3,
        }


def tiling_for(type: str, tokens: int, device: torch.device) -> Tiling:
    if type == "F32" or not has_tensor_cores(device):  # F32 weights meet float32 values
        return Tiling(32, 32, 32, warps=4, programs=512)
    if tokens <= 16:
        return Tiling(64, 16, 128, warps=4, programs=640)
    if tokens <= 128:
        return Tiling(64, 64, 64, warps=4, programs=400)
    return Tiling(128, 128, 64, warps=8, programs=132)


class Narrowed(NamedTuple):
    """Values as `gemm` takes them. Each token counts in a unit of its own, so none overflows."""

    values: Tensor
    units: Tensor | None


def narrow(x: Tensor, type: str) -> Narrowed:
    if type == "F32":
        return Narrowed(x, None)
    halves = torch.empty(x.shape, dtype=torch.float16, device=x.device)
    units = torch.empty(len(x), dtype=torch.float32, device=x.device)
    launch(_narrow, (len(x),), halves, units, x, x.stride(0), x.shape[1], 4096, num_warps=8)
    return Narrowed(halves, units)


@kernel
def _narrow(
    halves: tl.tensor,
    units: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, index = program(0), tl.arange(0, BLOCK)
    x += token * stride
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        largest = tl.maximum(largest, tl.abs(tl.load(x + start + index, start + index < width, 0)))
    unit = half_unit(tl.max(largest))
    tl.store(units + token, unit)
    for start in range(0, width, BLOCK):
        column = start + index
        values = tl.load(x + column, column < width) / unit
        tl.store(halves + token * width + column, values.to(tl.float16), column < width)


@triton.jit
def gemm(
    matrix: tl.tensor,
    codebook: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    units: tl.tensor,
    token: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """[row, token], over every `splits`th tile of columns. Rows need not exist; tokens must."""
    sums = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    x += token.to(tl.int64)[None, :] * stride
    for turn in range(split, (columns + COLUMNS - 1) // COLUMNS, splits):
        start = turn * COLUMNS
        column = tile_columns(start, COLUMNS, FORMAT)[:, None]
        values = tl.load(x + column, column < columns, 0)
        weights = tile(matrix, codebook, row, rows, start, columns, COLUMNS, FORMAT).to(
            values.dtype
        )
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if units is not None:
        sums *= tl.load(units + token)[None, :]
    return sums
