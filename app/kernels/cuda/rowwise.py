"""The operations that turn one row into another."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import TorchBatch
from .functions import activate, kernel, program, sigmoid
from .launch import launch

_BLOCK = tl.constexpr(1024)


def outputs(batch: TorchBatch, x: Tensor) -> Tensor:
    return _map(_gather, len(batch.outputs), x.shape[1], x, batch.outputs)


def columns(batch: TorchBatch, x: Tensor, start: int, size: int, period: int) -> Tensor:
    return _map(_columns, len(x), x.shape[1] // period * size, x, start, size, period)


def concat(batch: TorchBatch, left: Tensor, right: Tensor) -> Tensor:
    width = left.shape[1] + right.shape[1]
    return _map(_concat, len(left), width, left, right, right.stride(0), left.shape[1])


def add(batch: TorchBatch, x: Tensor, y: Tensor) -> Tensor:
    return _map(_add, len(x), x.shape[1], x, y, y.stride(0))


def scale(batch: TorchBatch, x: Tensor, weight: Tensor | None, size: int, factor: float) -> Tensor:
    return _map(_scale, len(x), x.shape[1], x, weight, float(factor), size == 1)


def softcap(batch: TorchBatch, x: Tensor, cap: float) -> Tensor:
    return _map(_softcap, len(x), x.shape[1], x, float(cap))


def gate(batch: TorchBatch, gate: Tensor, x: Tensor, activation: str, limit: float) -> Tensor:
    given = gate, gate.stride(0), float(limit), x.shape[1] // gate.shape[1], activation
    return _map(_gate, len(x), x.shape[1], x, *given)


def norm(batch: TorchBatch, x: Tensor, weight: Tensor | None, size: int, eps: float) -> Tensor:
    out, block = x.new_empty(x.shape), triton.next_power_of_2(size)
    given = x, x.stride(0), weight, size, float(eps), block
    launch(_norm, (len(x), x.shape[1] // size), out, *given, num_warps=min(-(-block // 256), 16))
    return out


def _map(function: Any, rows: int, width: int, x: Tensor, *others: Any) -> Tensor:
    out = x.new_empty(rows, width)
    launch(function, (rows, triton.cdiv(width, _BLOCK.value)), out, width, x, x.stride(0), *others)
    return out


@triton.jit
def _place(width: tl.tensor) -> tl.tuple:
    """This program's row and columns, and which of those exist."""
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    return program(0), column, column < width


@kernel
def _gather(
    out: tl.tensor, width: tl.tensor, x: tl.tensor, stride: tl.tensor, ids: tl.tensor
) -> None:
    row, column, inside = _place(width)
    source = tl.load(ids + row).to(tl.int64)
    tl.store(out + row * width + column, tl.load(x + source * stride + column, inside), inside)


@kernel
def _columns(
    out: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    PERIOD: tl.constexpr,
) -> None:
    row, column, inside = _place(width)
    source = column // SIZE * PERIOD + START + column % SIZE
    tl.store(out + row * width + column, tl.load(x + row * stride + source, inside), inside)


@kernel
def _concat(
    out: tl.tensor,
    width: tl.tensor,
    left: tl.tensor,
    left_stride: tl.tensor,
    right: tl.tensor,
    right_stride: tl.tensor,
    seam: tl.tensor,
) -> None:
    row, column, inside = _place(width)
    before = tl.load(left + row * left_stride + column, column < seam)
    after = tl.load(right + row * right_stride + column - seam, inside & (column >= seam))
    tl.store(out + row * width + column, tl.where(column < seam, before, after), inside)


@kernel
def _add(
    out: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
) -> None:
    row, column, inside = _place(width)
    total = tl.load(x + row * stride + column, inside) + tl.load(
        y + row * y_stride + column, inside
    )
    tl.store(out + row * width + column, total, inside)


@kernel
def _scale(
    out: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    factor: tl.tensor,
    SINGLE: tl.constexpr,
) -> None:
    row, column, inside = _place(width)
    y = tl.load(x + row * stride + column, inside) * factor
    if SINGLE:
        y *= tl.load(weight)
    elif weight is not None:
        y *= tl.load(weight + column, inside)
    tl.store(out + row * width + column, y, inside)


@kernel
def _softcap(
    out: tl.tensor, width: tl.tensor, x: tl.tensor, stride: tl.tensor, cap: tl.tensor
) -> None:
    row, column, inside = _place(width)
    tanh = 2 * sigmoid(2 * tl.load(x + row * stride + column, inside) / cap) - 1
    tl.store(out + row * width + column, cap * tanh, inside)


@kernel
def _gate(
    out: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    limit: tl.tensor,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row, column, inside = _place(width)
    opening = tl.load(gates + row * gate_stride + column // SHARING, inside)
    y = tl.load(x + row * stride + column, inside)
    y = tl.where(y > limit, limit, tl.where(y < -limit, -limit, y))
    if ACTIVATION == "swiglu_oai":
        y += 1
    y *= activate(tl.where(opening > limit, limit, opening), ACTIVATION)
    tl.store(out + row * width + column, y, inside)


@kernel
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, head, index = program(0), tl.program_id(1), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + head * size + index, index < size, 0)
    weighted = values
    if weight is not None:  # asked for before the sum, so that both loads wait together
        weighted *= tl.load(weight + index, index < size)
    y = weighted * tl.rsqrt(tl.sum(values * values) / size + eps)
    tl.store(out + (row * tl.num_programs(1) + head) * size + index, y, index < size)
