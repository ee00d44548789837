"""Greedy and top-k sampling in two launches, with the results of `sampling/sampler.py`.

The k likeliest tokens lie in the k groups with the largest maxima. So the first launch reduces each
group of logits to its maximum, and in the second, one program for each row ranks and draws.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import kernel, program
from .launch import launch

_GROUP = tl.constexpr(64)  # consecutive logits
_LOWEST = tl.constexpr(-(2**31))  # below the order of any float
_GROUPS = 32  # for each program of the first launch


def sample(logits: Tensor, settings: Tensor, max_top_k: int) -> tuple[Tensor, Tensor]:
    """Return each row's token, and its largest logit, which is NaN if any logit is.

    A row of `settings` has top-k (at least 1), top-p, min-p, the temperature and the random number.
    """
    (rows, width), groups = logits.shape, triton.cdiv(logits.shape[1], _GROUP.value)
    maxima = logits.new_empty(rows, groups, dtype=torch.int32)
    ids, best = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    given = maxima, groups, logits, logits.stride(0), width
    launch(_group_maxima, (rows, triton.cdiv(groups, _GROUPS)), *given, _GROUPS)
    shape = triton.next_power_of_2(groups), max_top_k
    launch(_draw, (rows,), ids, best, *given, settings, *shape, num_warps=8)
    return ids, best


@triton.jit
def _orders(logits: tl.tensor, token: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Load logits as integers of the same order. NaN is the largest, and -0 equals 0."""
    x = tl.load(logits + token, exists, 0)
    bits = tl.where(x == 0, 0, tl.where(x != x, 0x7FFFFFFF, x.to(tl.int32, bitcast=True)))
    return tl.where(exists, _flip_negative(bits), _LOWEST)


@triton.jit
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _top(orders: tl.tensor, index: tl.tensor, count: tl.tensor, RANKS: tl.constexpr) -> tl.tuple:
    """The `count` largest orders with their indices, best first. Ties go to the lower index."""
    keys, rank = orders.to(tl.int64) << 32 | 0x7FFFFFFF - index, tl.arange(0, RANKS)
    nothing = tl.full((), _LOWEST, tl.int64) << 32
    found = tl.zeros((RANKS,), tl.int64) + nothing
    for place in range(count):
        key = tl.max(keys)
        keys, found = tl.where(keys == key, nothing, keys), tl.where(rank == place, key, found)
    return (found >> 32).to(tl.int32), 0x7FFFFFFF - found.to(tl.int32)


@kernel
def _group_maxima(
    maxima: tl.tensor,
    groups: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    row, group = program(0), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    orders = _orders(logits + row * stride, token, token < width)
    tl.store(maxima + row * groups + group, tl.max(orders, 1), group < groups)


@kernel
def _draw(
    ids: tl.tensor,
    best: tl.tensor,
    maxima: tl.tensor,
    groups: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    settings: tl.tensor,
    GROUPS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    row, group, rank = program(0), tl.arange(0, GROUPS), tl.arange(0, RANKS)
    settings += row * 5
    count = tl.minimum(tl.load(settings).to(tl.int32), width)
    top_p, min_p = tl.load(settings + 1), tl.load(settings + 2)
    temperature, draw = tl.load(settings + 3), tl.load(settings + 4)

    orders = tl.load(maxima + row * groups + group, group < groups, _LOWEST)
    orders, chosen = _top(orders, group, count, RANKS)
    is_group = orders != _LOWEST
    token = tl.where(is_group, chosen, 0)[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    orders = _orders(logits + row * stride, token, is_group[:, None] & (token < width))
    orders, ranked = _top(orders, token, count, RANKS)
    values = _flip_negative(orders).to(tl.float32, bitcast=True)
    largest = tl.sum(tl.where(rank == 0, values, 0.0))

    # The candidates are sorted, so every filter keeps a prefix. NaN passes none.
    below = tl.where(rank < count, values.to(tl.float64) - largest, -float("inf"))
    least = tl.maximum(tl.log(min_p), -700 * temperature)  # exp(-700) is still above 0
    last = tl.sum(((rank > 0) & (below >= least)).to(tl.int32))
    if top_p < 1:
        running = tl.cumsum(tl.exp(below), 0)
        last = tl.minimum(last, tl.sum((running < top_p * tl.max(running)).to(tl.int32)))
    running = tl.cumsum(tl.exp(below / temperature), 0)
    drawn = tl.sum((running <= draw * tl.sum(tl.where(rank == last, running, 0.0))).to(tl.int32))
    tl.store(ids + row, tl.sum(tl.where(rank == tl.minimum(drawn, last), ranked, 0)))
    tl.store(best + row, largest)
