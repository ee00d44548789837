"""Matmul for many tokens, in tiles that dequantize as they go, or in cuBLAS after dequantizing.

Both end in the same epilogue: scale, bias, factor and residual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import TorchBatch
from .common import kernel, program
from .formats import codebook_on
from .launch import launch
from .tiles import Fp16Input, Tiling, cast_to_fp16, format_of, gemm, tile, tile_columns, tiling_for
from .weights import DeviceMatrix

_MAX_JOINED = 3
_SPLIT_COLUMNS = 512  # the fewest that are worth a program
_BLOCK = 512
_DEQUANTIZED_BYTES = 32 << 20  # of a matrix at a time for cuBLAS, and as many of its results
_DEQUANTIZE_TILE = 32, 128

_Joined = list[tuple[DeviceMatrix, Tensor | None, Tensor | None]]  # each with its scale and bias


def matmul(
    batch: TorchBatch,
    x: Tensor,
    weights: Sequence[DeviceMatrix],
    scales: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    factor: float,
    residual: Tensor | None,
    tile_tokens: int = 64,
) -> Tensor:
    (tokens, columns), width = x.shape, sum(weight.rows for weight in weights)
    groups = list(_join(list(zip(weights, scales, biases, strict=True))))
    splits = min(_splits(joined, x, tile_tokens) for joined in groups)
    out = x.new_empty(splits * tokens, width)
    inputs: dict[bool, Fp16Input] = {}
    start = 0
    for joined in groups:
        type = joined[0][0].type
        added = (None, 0) if residual is None else (residual[:, start:], residual.stride(0))
        matrices = *_matrix_arguments(joined), codebook_on(x.device, type)
        shared = *matrices, columns, tokens, out[:, start:], width, float(factor), *added
        if (exact := type == "F32") not in inputs:
            inputs[exact] = cast_to_fp16(x, type)
        (values, units), tiling = inputs[exact], tiling_for(type, tile_tokens, x.device)
        grid = _programs(joined, tokens, tiling), splits
        launch(_gemm, grid, *shared, values, values.stride(0), units, **tiling.settings(type))
        start += sum(weight.rows for weight, *_ in joined)
    if splits == 1:
        return out
    total = x.new_empty(tokens, width)
    launch(_sum, (tokens, triton.cdiv(width, _BLOCK)), total, out, width, splits, _BLOCK)
    return total


def cublas_matmul(
    batch: TorchBatch,
    x: Tensor,
    weights: Sequence[DeviceMatrix],
    scales: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    factor: float,
    residual: Tensor | None,
) -> Tensor:
    """Dequantize some rows at a time to float16, and let cuBLAS sum in float32."""
    (tokens, columns), width = x.shape, sum(weight.rows for weight in weights)
    out, (values, units), start = x.new_empty(tokens, width), cast_to_fp16(x, "F16"), 0
    at_once = max(1, _DEQUANTIZED_BYTES // max(2 * columns, 4 * tokens) // 256) * 256
    for weight, scale, bias in zip(weights, scales, biases, strict=True):
        for first in range(0, weight.rows, at_once):
            count = min(at_once, weight.rows - first)
            halves = values.new_empty(count, columns)
            grid = tuple(map(triton.cdiv, halves.shape, _DEQUANTIZE_TILE))
            matrix = weight.data, codebook_on(x.device, weight.type), weight.rows, columns
            shape = *_DEQUANTIZE_TILE, format_of(weight.type)
            launch(_dequantize, grid, halves, *matrix, first, count, *shape)
            sums = torch.mm(values, halves.T, out_dtype=torch.float32)
            launch(
                _epilogue, (tokens, triton.cdiv(count, _BLOCK)), out, width, start, first, count,
                sums, units, scale, bias, float(factor), residual,
                0 if residual is None else residual.stride(0), _BLOCK,
            )  # fmt: skip
        start += weight.rows
    return out


def _programs(joined: _Joined, tokens: int, tiling: Tiling) -> int:
    return -(-tokens // tiling.tokens) * sum(
        -(-weight.rows // tiling.rows) for weight, *_ in joined
    )


def _splits(joined: _Joined, x: Tensor, tile_tokens: int) -> int:
    """Choose the split-K factor: if tiles are too few to fill a GPU, programs share each one."""
    tiling = tiling_for(joined[0][0].type, tile_tokens, x.device)
    wanted = tiling.programs // _programs(joined, len(x), tiling)
    return max(1, min(wanted, x.shape[1] // _SPLIT_COLUMNS))


def _join(matrices: _Joined) -> Iterator[_Joined]:
    """Group consecutive matrices that one launch can take."""
    for _, group in groupby(matrices, lambda m: (m[0].type, m[1] is None, m[2] is None)):
        alike = list(group)
        yield from (
            alike[start : start + _MAX_JOINED] for start in range(0, len(alike), _MAX_JOINED)
        )


def _matrix_arguments(joined: _Joined) -> list[Any]:
    """List each matrix's data, scale, bias and rows. Empty ones pad it, to share one variant."""
    each = [(weight.data, scale, bias, weight.rows) for weight, scale, bias in joined]
    each += [(*each[0][:3], 0)] * (_MAX_JOINED - len(joined))
    return [argument for arguments in each for argument in arguments]


@triton.jit
def _locate(
    tile: tl.tensor, rows_a: tl.tensor, rows_b: tl.tensor, rows_c: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """A tile's matrix, its first row there, that matrix's rows, and its first result column."""
    b = (rows_a + ROWS - 1) // ROWS
    c = b + (rows_b + ROWS - 1) // ROWS
    which = (tile >= b).to(tl.int32) + (tile >= c).to(tl.int32)
    first, rows = (tile - _pick(which, 0, b, c)) * ROWS, _pick(which, rows_a, rows_b, rows_c)
    return which, first, rows, _pick(which, 0, rows_a, rows_a + rows_b)


@triton.jit
def _pick(which: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, a, tl.where(which == 1, b, c))


@kernel
def _gemm(
    a: tl.tensor,
    scale_a: tl.tensor,
    bias_a: tl.tensor,
    rows_a: tl.tensor,
    b: tl.tensor,
    scale_b: tl.tensor,
    bias_b: tl.tensor,
    rows_b: tl.tensor,
    c: tl.tensor,
    scale_c: tl.tensor,
    bias_c: tl.tensor,
    rows_c: tl.tensor,
    codebook: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    groups = (tokens + TOKENS - 1) // TOKENS  # neighbouring programs read the same weights
    token = tl.program_id(0) % groups * TOKENS + tl.arange(0, TOKENS)
    which, first, rows, start = _locate(tl.program_id(0) // groups, rows_a, rows_b, rows_c, ROWS)
    matrix, row = _pick(which, a, b, c), first + tl.arange(0, ROWS)
    read = tl.minimum(token, tokens - 1)
    split, splits = tl.program_id(1), tl.num_programs(1)
    y = gemm(
        matrix, codebook, row, rows, columns, x, stride, units, read, split, splits, COLUMNS, FORMAT
    )
    row, token = row[:, None], token.to(tl.int64)[None, :]
    added = row < tl.where(split == 0, rows, 0)  # by the first split only
    if scale_a is not None:
        y *= tl.load(_pick(which, scale_a, scale_b, scale_c))
    if bias_a is not None:
        y += tl.load(_pick(which, bias_a, bias_b, bias_c) + row, added, 0)
    y *= factor
    if residual is not None:
        y += tl.load(residual + token * residual_stride + start + row, added & (token < tokens), 0)
    out += (split * tokens + token) * width + start + row
    tl.store(out, y, (row < rows) & (token < tokens))


@kernel
def _dequantize(
    out: tl.tensor,
    matrix: tl.tensor,
    codebook: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    row, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    weights = tile(matrix, codebook, first + row, rows, start, columns, COLUMNS, FORMAT)
    row, column = row[:, None], tile_columns(start, COLUMNS, FORMAT)[None, :]
    tl.store(out + row * columns + column, weights, (row < count) & (column < columns))


@kernel
def _epilogue(
    out: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    units: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Finish `count` rows from `first` on, of a matrix whose results begin at column `start`."""
    token, index = program(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(sums + token * count + index, index < count) * tl.load(units + token)
    if scale is not None:
        y *= tl.load(scale)
    if bias is not None:
        y += tl.load(bias + first + index, index < count)
    y *= factor
    if residual is not None:
        y += tl.load(residual + token * residual_stride + start + first + index, index < count)
    tl.store(out + token * width + start + first + index, y, index < count)


@kernel
def _sum(
    out: tl.tensor, parts: tl.tensor, width: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Add up the splits in a fixed order, which atomic additions would not keep."""
    token, column = program(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(
            parts + (split * tl.num_programs(0) + token) * width + column, column < width
        )
    tl.store(out + token * width + column, total, column < width)
