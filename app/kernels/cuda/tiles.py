"""The inner loops of matmul and experts, for any tensor type: `gemm` and `matvec`.

`FORMAT` is a type's name, then the columns, bytes and gap of its blocks: see `format_of`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.weights import TENSOR_TYPES
from .common import (
    PANEL,
    bytes_to_floats,
    e4m3,
    fp16_unit,
    has_tensor_cores,
    kernel,
    program,
    stack,
)
from .dequantize import dequantize, first_column
from .formats import QUANTIZED
from .launch import launch


class Tiling(NamedTuple):
    """The tile shape and launch settings of a `gemm`."""

    rows: int
    tokens: int
    columns: int
    warps: int
    programs: int  # enough to fill a large GPU

    def settings(self, type: str) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "TOKENS": self.tokens,
            "COLUMNS": self.columns,
            "FORMAT": format_of(type),
            "num_warps": self.warps,
            "num_stages": 3,
        }


class Fp16Input(NamedTuple):
    """The input of `gemm`. Each token is divided by a unit of its own, so that none overflows."""

    values: Tensor
    units: Tensor | None


def tiling_for(type: str, tokens: int, device: torch.device) -> Tiling:
    """The tiling with this many tokens, or the only one that the type and the GPU allow."""
    if type == "F32" or not has_tensor_cores(device):  # F32 weights take float32 inputs
        return Tiling(32, 32, 32, warps=4, programs=512)
    if tokens <= 16:
        return Tiling(64, 16, 128, warps=4, programs=640)
    if tokens <= 64:
        return Tiling(64, 64, 64, warps=4, programs=400)
    return Tiling(128, 128, 64, warps=8, programs=132)


def cast_to_fp16(x: Tensor, type: str) -> Fp16Input:
    if type == "F32":
        return Fp16Input(x, None)
    halves = torch.empty(x.shape, dtype=torch.float16, device=x.device)
    units = torch.empty(len(x), dtype=torch.float32, device=x.device)
    launch(_cast_to_fp16, (len(x),), halves, units, x, x.stride(0), x.shape[1], 4096, num_warps=8)
    return Fp16Input(halves, units)


def format_of(type: str) -> tuple[str, int, int, int]:
    if format := QUANTIZED.get(type):
        return type, format.columns, format.nbytes, format.gap
    return type, 1, TENSOR_TYPES[type].nbytes, 16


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
    """Multiply a tile of rows by a tile of tokens on tensor cores, summing in float32.

    The result is [row, token], over every `splits`th tile of columns. Only the tokens must exist.
    """
    sums = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    x += token.to(tl.int64)[None, :] * stride
    for i in range(split, (columns + COLUMNS - 1) // COLUMNS, splits):
        start = i * COLUMNS
        column = tile_columns(start, COLUMNS, FORMAT)[:, None]
        values = tl.load(x + column, column < columns, 0)
        weights = tile(matrix, codebook, row, rows, start, columns, COLUMNS, FORMAT).to(
            values.dtype
        )
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if units is not None:
        sums *= tl.load(units + token)[None, :]
    return sums


@triton.jit
def matvec(
    matrix: tl.tensor,
    codebook: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    WARPS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Multiply 16 rows, from `first` on, by one token in float32. The result is [row, 1]."""
    if FORMAT[1] == 1:
        row, sums = first + tl.arange(0, PANEL), tl.zeros((PANEL, 64 * WARPS), tl.float32)
        for start in range(0, columns, 64 * WARPS):
            # With four columns to a thread in both loads, no value passes between threads.
            column = tl.max_contiguous(start + tl.arange(0, 64 * WARPS), 4)[None, :]
            weights = _floats(matrix, row, rows, column, columns, FORMAT).to(tl.float32)
            at = tl.broadcast_to(x + column, weights.shape)
            sums += weights * tl.load(at, column < columns, 0)
        products = tl.sum(sums, 1)
    else:
        products = _panel_products(matrix, codebook, first // PANEL, columns, x, 32 * WARPS, FORMAT)
    return products[:, None]


@triton.jit
def _panel_products(
    matrix: tl.tensor,
    codebook: tl.tensor,
    panel: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Multiply a panel by one token. A thread takes one part of four rows at a time.

    The first axis is the thread, and every load is [THREADS, 4]. All then have the same layout, and
    nothing passes between threads until the last line.
    """
    thread, four = tl.arange(0, THREADS)[:, None], tl.arange(0, 4)[None, :]
    lane = thread % 4 * 4 + four
    sums = tl.zeros((THREADS, 4), tl.float32)
    for start in range(0, columns // 32, THREADS // 4):
        wanted = start + thread // 4
        part = tl.minimum(wanted, columns // 32 - 1).to(tl.uint32)
        block = block_of(matrix, panel, part, columns, FORMAT)
        more = sums
        for run in tl.static_range(2):
            codes, scale, min = dequantize(
                block, lane, part % (FORMAT[1] // 32), codebook, run, FORMAT
            )
            tiny, factors = bytes_to_floats(codes)
            at = x + first_column(part, run, FORMAT[3]) + four
            xs = stack(tl.load(at), tl.load(at + 4), tl.load(at + 8), tl.load(at + 12))
            xs = xs.permute(0, 2, 1).reshape(THREADS, 1, 4, 4)
            dots = tl.sum((tiny * (xs * factors)).reshape(THREADS, 4, 16), 2)
            more += dots * 2.0**69 * scale
            more -= tl.sum(xs.reshape(THREADS, 1, 16), 2) * min
        sums = tl.where(wanted < columns // 32, more, sums)
    return tl.sum(sums.reshape(THREADS // 4, PANEL), 0)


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
    """Dequantize [row, COLUMNS]. Beyond the matrix's edges are arbitrary weights of it, or 0."""
    if FORMAT[1] == 1:
        column = start + tl.arange(0, COLUMNS)[None, :]
        weights = _floats(matrix, row, rows, column, columns, FORMAT)
    else:
        part = tl.minimum(start // 32 + tl.arange(0, COLUMNS // 32), columns // 32 - 1)[:, None]
        panel, lane = tl.minimum(row // PANEL, (rows - 1) // PANEL)[None, :], (row % PANEL)[None, :]
        block = block_of(matrix, panel, part, columns, FORMAT)
        part %= FORMAT[1] // 32
        first = _load_run(block, lane, part, codebook, 0, FORMAT)
        runs = tl.join(first, _load_run(block, lane, part, codebook, 1, FORMAT))
        weights = runs.permute(1, 0, 4, 2, 3).reshape(row.shape[0], COLUMNS)
    return weights


@triton.jit
def _floats(
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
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
    return weights


@triton.jit
def _load_run(
    block: tl.tensor,
    lane: tl.tensor,
    part: tl.tensor,
    codebook: tl.tensor,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    codes, scale, min = dequantize(block, lane, part, codebook, RUN, FORMAT)
    tiny, factors = bytes_to_floats(codes)
    scale = (scale * 2.0**69).reshape(codes.shape[0], codes.shape[1], 1, 1)
    return tiny * factors * scale - min.reshape(codes.shape[0], codes.shape[1], 1, 1)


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
def block_of(
    matrix: tl.tensor, panel: tl.tensor, part: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    number = panel.to(tl.int64) * (columns // FORMAT[1]) + part // (FORMAT[1] // 32)
    return matrix + number * (FORMAT[2] * PANEL)


@kernel
def _cast_to_fp16(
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
    unit = fp16_unit(tl.max(largest))
    tl.store(units + token, unit)
    for start in range(0, width, BLOCK):
        column = start + index
        values = tl.load(x + column, column < width) / unit
        tl.store(halves + token * width + column, values.to(tl.float16), column < width)
