"""Choosing each token's experts."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import TorchBatch
from .functions import INF, activate, kernel, program
from .launch import launch


def route(
    batch: TorchBatch,
    logits: Tensor,
    used: int,
    scoring: str,
    normalize: bool,
    factor: float,
    bias: Tensor | None,
    scales: Tensor | None,
    table: Tensor | None,
) -> Tensor:
    tokens, count = logits.shape
    out = logits.new_empty(tokens, 2 * used)
    given = logits, logits.stride(0), count, float(factor), bias, scales, table, batch.tokens
    experts, ranks = triton.next_power_of_2(count), triton.next_power_of_2(used)
    shape = scoring, normalize, used, ranks, experts
    launch(_route, (tokens,), out, *given, *shape, num_warps=1 if experts <= 512 else 4)
    return out


@kernel
def _route(
    out: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    USED: tl.constexpr,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    token, expert, rank = program(0), tl.arange(0, EXPERTS), tl.arange(0, RANKS)
    scores = tl.load(logits + token * stride + expert, expert < count, -INF)
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = activate(scores, SCORING)
    if table is not None:
        named = tl.load(table + tl.load(ids + token) * USED + rank, rank < USED, 0)
        chosen = named.to(tl.int32)
    else:
        merit = scores
        if bias is not None:
            merit += tl.load(bias + expert, expert < count)
        merit, chosen = tl.where(expert < count, merit, -INF), tl.zeros((RANKS,), tl.int32)
        for turn in range(USED):
            best = tl.min(tl.where(merit == tl.max(merit), expert, count))
            merit, chosen = (
                tl.where(expert == best, -INF, merit),
                tl.where(rank == turn, best, chosen),
            )
    # These become addresses, so not even a NaN among the logits may name an expert that is not.
    chosen = tl.minimum(tl.maximum(chosen, 0), count - 1)
    picked = (chosen[:, None] == expert[None, :]) & (rank < USED)[:, None]
    weights = tl.sum(tl.where(picked, scores[None, :], 0.0), 1)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + chosen)
    tl.store(out + token * 2 * USED + rank, chosen.to(tl.float32), rank < USED)
    tl.store(out + token * 2 * USED + USED + rank, weights * factor, rank < USED)
