"""Hyper-connections: several residual streams, side by side in one row."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import TorchBatch
from .functions import INF, kernel, program, sigmoid
from .launch import launch

_BLOCK = tl.constexpr(512)


def collapse(
    batch: TorchBatch, streams: Tensor, logits: Tensor, scale: Tensor, base: Tensor, eps: float
) -> Tensor:
    tokens, count = logits.shape
    out = streams.new_empty(tokens, width := streams.shape[1] // count)
    given = streams, streams.stride(0), logits, logits.stride(0), scale, base, float(eps)
    launch(_collapse, (tokens, triton.cdiv(width, _BLOCK.value)), out, width, *given, count)
    return out


def expand(
    batch: TorchBatch,
    streams: Tensor,
    x: Tensor,
    logits: Tensor,
    scale: Tensor,
    base: Tensor,
    eps: float,
    rounds: int,
) -> Tensor:
    (tokens, width), out = x.shape, streams.new_empty(streams.shape)
    count = streams.shape[1] // width
    launch(
        _expand, (tokens, triton.cdiv(width, _BLOCK.value)), out, width, streams, streams.stride(0),
        x, x.stride(0), logits, logits.stride(0), scale, base, float(eps), rounds, count,
        triton.next_power_of_2(count),
    )  # fmt: skip
    return out


@kernel
def _collapse(
    out: tl.tensor,
    width: tl.tensor,
    streams: tl.tensor,
    stride: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    token, column = program(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((_BLOCK,), tl.float32)
    for stream in tl.static_range(COUNT):
        logit = tl.load(logits + token * logits_stride + stream)
        share = sigmoid(logit * tl.load(scale) + tl.load(base + stream)) + eps
        total += share * tl.load(streams + token * stride + stream * width + column, column < width)
    tl.store(out + token * width + column, total, column < width)


@kernel
def _expand(
    out: tl.tensor,
    width: tl.tensor,
    streams: tl.tensor,
    stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    eps: tl.tensor,
    rounds: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Each program computes the token's small mixing matrix for itself, which saves a launch."""
    token, column = program(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    stream = tl.arange(0, PADDED)
    exists, logits = stream < COUNT, logits + token * logits_stride
    shares = tl.load(logits + stream, exists, 0) * tl.load(scale + 1)
    shares = 2 * sigmoid(shares + tl.load(base + COUNT + stream, exists, 0))

    pair, both = stream[:, None] * COUNT + stream[None, :], exists[:, None] & exists[None, :]
    mixing = tl.load(logits + COUNT + pair, both, 0) * tl.load(scale + 2)
    mixing = tl.where(exists[None, :], mixing + tl.load(base + 2 * COUNT + pair, both, 0), -INF)
    mixing = tl.exp(mixing - tl.max(mixing, 1)[:, None])
    mixing = tl.where(both, mixing / tl.sum(mixing, 1)[:, None] + eps, 0.0)
    mixing = tl.where(both, mixing / (tl.sum(mixing, 0)[None, :] + eps), 0.0)
    for _ in range(rounds - 1):  # Sinkhorn: rows and columns in turn come to sum to 1
        mixing = tl.where(both, mixing / (tl.sum(mixing, 1)[:, None] + eps), 0.0)
        mixing = tl.where(both, mixing / (tl.sum(mixing, 0)[None, :] + eps), 0.0)

    inside = column < width
    total = shares[:, None] * tl.load(x + token * x_stride + column, inside)[None, :]
    for source in tl.static_range(COUNT):
        weights = tl.sum(tl.where(stream[:, None] == source, mixing, 0.0), 0)
        values = tl.load(streams + token * stride + source * width + column, inside)
        total += weights[:, None] * values[None, :]
    at = (token * COUNT + stream[:, None]) * width + column[None, :]
    tl.store(out + at, total, exists[:, None] & inside[None, :])
