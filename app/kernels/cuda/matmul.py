"""Matmul with several matrices at once, and a fused epilogue: scale, bias, factor and residual."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import TorchBatch
from .common import kernel, program
from .formats import codebook_on
from .launch import launch
from .tiles import Fp16Input, cast_to_fp16, gemm, matvec, matvec_settings, tiling_for
from .weights import DeviceMatrix

MATVEC_TOKENS = 3  # each dequantizes the weights again, but only the first misses the cache
_MAX_JOINED = 3
_SPLIT_COLUMNS = 512  # the fewest that are worth a program
_BLOCK = 512

_Joined = list[tuple[DeviceMatrix, Tensor | None, Tensor | None]]  # each with its scale and bias


def matmul(
    batch: TorchBatch,
    x: Tensor,
    weights: Sequence[DeviceMatrix],
    scales: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    factor: float,
    residual: Tensor | None,
) -> Tensor:
    (tokens, columns), width = x.shape, sum(weight.rows for weight in weights)
    groups = list(_join(list(zip(weights, scales, biases, strict=True))))
    splits = 1 if tokens <= MATVEC_TOKENS else min(_splits(joined, x) for joined in groups)
    out = x.new_empty(splits * tokens, width)
    inputs: dict[bool, Fp16Input] = {}
    start = 0
    for joined in groups:
        type = joined[0][0].type
        added = (None, 0) if residual is None else (residual[:, start:], residual.stride(0))
        matrices = *_matrix_arguments(joined), codebook_on(x.device, type)
        shared = *matrices, columns, tokens, out[:, start:], width, float(factor), *added
        if tokens <= MATVEC_TOKENS:
            settings = matvec_settings(type, columns)
            programs = _programs(joined, tokens, settings["ROWS"], 1)
            launch(_matvec, (programs,), *shared, x, x.stride(0), **settings)
        else:
            if (exact := type == "F32") not in inputs:
                inputs[exact] = cast_to_fp16(x, type)
            (values, units), tiling = inputs[exact], tiling_for(type, tokens, x.device)
            grid = _programs(joined, tokens, tiling.rows, tiling.tokens), splits
            launch(_gemm, grid, *shared, values, values.stride(0), units, **tiling.settings(type))
        start += sum(weight.rows for weight, *_ in joined)
    if splits == 1:
        return out
    total = x.new_empty(tokens, width)
    launch(_sum, (tokens, triton.cdiv(width, _BLOCK)), total, out, width, splits, _BLOCK)
    return total


def _programs(joined: _Joined, tokens: int, tile_rows: int, tile_tokens: int) -> int:
    return -(-tokens // tile_tokens) * sum(-(-weight.rows // tile_rows) for weight, *_ in joined)


def _splits(joined: _Joined, x: Tensor) -> int:
    """Choose the split-K factor: if tiles are too few to fill a GPU, programs share each one."""
    tiling = tiling_for(joined[0][0].type, len(x), x.device)
    wanted = tiling.programs // _programs(joined, len(x), tiling.rows, tiling.tokens)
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
def _matvec(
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
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    tile, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    which, first, rows, start = _locate(tile, rows_a, rows_b, rows_c, ROWS)
    matrix, row = _pick(which, a, b, c), first + tl.arange(0, ROWS)
    y = matvec(matrix, codebook, first, rows, columns, x + token * stride, ROWS, THREADS, FORMAT)
    if scale_a is not None:
        y *= tl.load(_pick(which, scale_a, scale_b, scale_c))
    if bias_a is not None:
        y += tl.load(_pick(which, bias_a, bias_b, bias_c) + row, row < rows)
    y *= factor
    if residual is not None:
        y += tl.load(residual + token * residual_stride + start + row, row < rows)
    tl.store(out + token * width + start + row, y, row < rows)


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
