"""The reference kernel for experts, made to do what the tuned one does: take a wave, and count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..reference import experts as reference
from ..reference.operands import Table, TorchBatch
from .operands import DeviceStack


def experts(
    batch: TorchBatch, x: Tensor, routing: Tensor, stack: DeviceStack, **others: Any
) -> Tensor:
    chosen, weights = routing.chunk(2, 1)
    numbers, tables = chosen.long(), cast("Sequence[Sequence[Table]]", stack)
    if stack.heat is not None:
        stack.heat.index_add_(0, numbers.flatten(), numbers.new_ones(numbers.numel()))
    if isinstance(stack.experts, Tensor):  # all are here
        return reference.experts(batch, x, routing, tables, **others)
    # Each visit to the wave passes for a token that uses one expert.
    tokens, ranks = torch.where(stack.addresses[numbers] != 0)
    alone = torch.stack([chosen[tokens, ranks], weights[tokens, ranks]], 1)
    results = x.new_zeros(*chosen.shape, x.shape[1])
    results[tokens, ranks] = reference.experts(batch, x[tokens], alone, tables, **others)
    return results.sum(1)
