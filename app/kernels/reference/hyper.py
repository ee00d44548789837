"""Hyper-connections: several residual streams, side by side in one row (DeepSeek-V4)."""

from __future__ import annotations

import torch
from torch import Tensor

from .operands import TorchBatch

__all__ = ["collapse", "expand"]


def collapse(
    batch: TorchBatch, streams: Tensor, logits: Tensor, scale: Tensor, base: Tensor, eps: float
) -> Tensor:
    count = logits.shape[1]
    shares = torch.sigmoid(logits * scale[0] + base[:count]) + eps
    return (shares[..., None] * streams.unflatten(1, (count, -1))).sum(1)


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
    count = streams.shape[1] // x.shape[1]
    shares = 2 * torch.sigmoid(logits[:, :count] * scale[1] + base[count : 2 * count])
    mixing = (logits[:, count:] * scale[2] + base[2 * count :]).unflatten(1, (count, count))
    mixing = mixing.softmax(2) + eps
    for turn in range(2 * rounds - 1):  # Sinkhorn: columns and rows in turn come to sum to 1
        mixing = mixing / (mixing.sum(1 + turn % 2, keepdim=True) + eps)
    mixed = (mixing[..., None] * streams.unflatten(1, (count, 1, -1))).sum(1)
    return (shares[..., None] * x[:, None] + mixed).flatten(1)
