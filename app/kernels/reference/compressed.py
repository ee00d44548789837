"""Attention over a window of recent rows and a choice of compressed ones (DeepSeek-V4).

No shape here depends on a tensor's values, so these run inside a CUDA graph as they are.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...core.state import NO_PAGE, PAGE_ROWS
from .attention import softmax_with_sinks
from .operands import Paged, TorchBatch

__all__ = ["append", "compress", "select", "sparse_attention"]


def _lines(rows: Paged) -> Tensor:
    return rows.pages.unflatten(1, (PAGE_ROWS, -1))


def _read(batch: TorchBatch, history: Paged, rows: Tensor) -> Tensor:
    """[token, n, width]. A negative row is one that does not exist, and reads as zeros."""
    found = _lines(history)[history.locate(batch, rows)].float()
    return found.masked_fill(rows[..., None] < 0, 0)


def _latest(batch: TorchBatch, count: int) -> Tensor:
    """The last `count` positions up to each token's own."""
    return batch.positions[:, None] + torch.arange(1 - count, 1, device=batch.positions.device)


def _complete(batch: TorchBatch, history: Paged) -> Tensor:
    """For each token, the rows that end at or before it, padded with -1."""
    tokens, stride = batch.positions[:, None] + 1, history.pool.stride
    # The host knows the length only on the CPU, where it also keeps the shape out of the bits.
    on_host = tokens.device.type == "cpu"
    count = int(tokens.max()) // stride if on_host else batch.tables.shape[2] * PAGE_ROWS // stride
    rows = torch.arange(count, device=tokens.device)
    return torch.where(rows < tokens // stride, rows, -1)


def append(batch: TorchBatch, x: Tensor, rows: Paged) -> None:
    tokens, stride = batch.positions[:, None] + 1, rows.pool.stride
    page, line = rows.locate(batch, tokens // stride - 1)
    _lines(rows)[page.masked_fill(tokens % stride != 0, NO_PAGE), line] = rows.narrow(x)[:, None]


def compress(batch: TorchBatch, history: Paged, bias: Tensor, ratio: int, overlap: bool) -> Tensor:
    positions = _latest(batch, ratio * (1 + overlap))
    values, gates = _read(batch, history, positions).chunk(2, -1)
    gates = gates + bias.view(ratio, -1).repeat(1 + overlap, 1)
    gates = gates.masked_fill(positions[..., None] < 0, -math.inf)
    if overlap:  # the group before gives its first half of columns, this group its second
        size = values.shape[2] // 2
        values, gates = (
            torch.cat([x[:, :ratio, :size], x[:, ratio:, size:]], 1) for x in (values, gates)
        )
    return (values * gates.softmax(1)).sum(1).masked_fill((positions[:, -1:] + 1) % ratio != 0, 0)


def select(batch: TorchBatch, q: Tensor, weights: Tensor, history: Paged, count: int) -> Tensor:
    rows = _complete(batch, history)
    keys = _read(batch, history, rows)
    matches = (q.unflatten(1, (weights.shape[1], -1)) @ keys.mT).relu()
    scores = (matches * weights[..., None]).sum(1).masked_fill(rows < 0, -math.inf)
    best = rows.gather(1, scores.argsort(stable=True, dim=1, descending=True)[:, :count].sort()[0])
    return torch.nn.functional.pad(best.float(), (0, count - best.shape[1]), value=-1)


def sparse_attention(
    batch: TorchBatch,
    q: Tensor,
    recent: Paged,
    distant: Paged | None,
    chosen: Tensor | None,
    sinks: Tensor,
) -> Tensor:
    rows = _latest(batch, recent.pool.window or 1)
    keys = _read(batch, recent, rows)  # they are the values too
    if distant is not None:
        far = _complete(batch, distant) if chosen is None else chosen.long()
        rows, keys = torch.cat([rows, far], 1), torch.cat([keys, _read(batch, distant, far)], 1)
    size = keys.shape[2]
    scores = q.unflatten(1, (-1, size)) @ keys.mT * size**-0.5
    scores = scores.masked_fill(rows[:, None] < 0, -math.inf)
    return (softmax_with_sinks(scores, sinks) @ keys).flatten(1)
