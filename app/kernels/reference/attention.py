"""Rotary positions and paged attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...core.state import PAGE_ROWS
from . import rowwise
from .operands import Paged, TorchBatch, each_span

__all__ = ["angles", "attention", "rope", "store"]


def angles(
    batch: TorchBatch, frequencies: Tensor, divisors: Tensor | None, magnitude: float, shift: int
) -> Tensor:
    if divisors is not None:
        frequencies = frequencies / divisors
    turns = (batch.positions + shift)[:, None] * frequencies
    return torch.cat([turns.cos(), turns.sin()], 1) * magnitude


def rope(
    batch: TorchBatch,
    x: Tensor,
    angles: Tensor,
    size: int,
    adjacent: bool,
    offset: int,
    norm: Tensor | None,
    eps: float,
) -> Tensor:
    if norm is not None:
        x = rowwise.norm(batch, x, norm, size, eps)
    heads, end = x.unflatten(1, (-1, size)), offset + angles.shape[1]
    pairs, axis = ((-1, 2), -1) if adjacent else ((2, -1), -2)
    a, b = heads[..., offset:end].unflatten(-1, pairs).unbind(axis)
    cos, sin = angles[:, None].chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([heads[..., :offset], turned, heads[..., end:]], -1).flatten(1)


def _keys_and_values(rows: Paged, size: int) -> tuple[Tensor, Tensor]:
    """Views of shape [page, line, head, size]. In memory, a head's keys lie transposed."""
    keys, values = rows.pages.unflatten(1, (-1, 2, PAGE_ROWS * size)).unbind(2)
    return (
        keys.unflatten(2, (size, PAGE_ROWS)).permute(0, 3, 1, 2),
        values.unflatten(2, (PAGE_ROWS, size)).transpose(1, 2),
    )


def store(batch: TorchBatch, k: Tensor, v: Tensor, rows: Paged, size: int, **turning: Any) -> None:
    keys, values = _keys_and_values(rows, size)
    where = rows.locate(batch, batch.positions[:, None])
    keys[where] = rows.narrow(rope(batch, k, size=size, **turning)).unflatten(1, (1, -1, size))
    values[where] = rows.narrow(v).unflatten(1, (1, -1, size))


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """`scores` is [token, head, key]. A sink is a key with a fixed score and no value."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1).softmax(-1)[..., :-1]


def attention(
    batch: TorchBatch, q: Tensor, history: Paged, size: int, factor: float, sinks: Tensor | None
) -> Tensor:
    keys, values = _keys_and_values(history, size)
    results = []
    for span, tokens, start in each_span(batch):
        end = start + tokens.stop - tokens.start
        window = history.pool.window or end
        seen = torch.arange(max(0, start + 1 - window), end, device=q.device)
        where = batch.tables[history.table, span, seen // PAGE_ROWS], seen % PAGE_ROWS
        queries = q[tokens].unflatten(1, (keys.shape[2], -1, size))
        scores = torch.einsum("thgd,khd->thgk", queries, keys[where].float()).flatten(1, 2) * factor
        age = batch.positions[tokens, None, None] - seen
        scores = scores.masked_fill((age < 0) | (age >= window), -math.inf)
        weights = softmax_with_sinks(scores, sinks).unflatten(1, queries.shape[1:3])
        results.append(torch.einsum("thgk,khd->thgd", weights, values[where].float()).flatten(1))
    return torch.cat(results)
