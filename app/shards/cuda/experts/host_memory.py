"""What all GPUs share of the `host` store: its pinned memory, and the CPU's expert pool."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ....core.weights import Weight
from ....ir.values import Stack
from ....kernels.cpu.pool import ExpertPool
from ....kernels.cpu.weights import HostStack
from ....kernels.cuda.formats import PANEL, QUANTIZED, packed_bytes
from ....kernels.cuda.weights import expert_layout
from ....stores.experts.local import HostStore
from ...expert_source import ExpertSource
from .. import runtime
from ..memory import Staging

log = logging.getLogger("layershift")


class HostMemory:
    """Pins the store's experts where they lie, so they are held once, and owns the expert pool.

    Both last from the first GPU's `join` to the last one's `leave`. Those calls and `pin` block.
    """

    def __init__(self, store: HostStore, threads: int) -> None:
        self.store, self._threads = store, threads
        self.is_pageable = False  # the system has refused to pin some
        self._pool: ExpertPool | None = None
        self._pinned: dict[int, HostStack] = {}  # by layer; they must not be unmapped while pinned
        self._members = 0
        self._lock = threading.Lock()

    @classmethod
    def of(cls, source: ExpertSource | None, threads: int) -> HostMemory | None:
        """None unless the store is `host`, and the C kernels can compute its experts."""
        if not (source and isinstance(store := source.store, HostStore) and store.library):
            return None
        most = max(source.stacks[layer].count for layer in source.slots)
        return cls(store, threads) if most < store.library.c.MAX_EXPERTS else None

    def join(self) -> ExpertPool:
        assert self.store.library
        with self._lock:
            self._pool = self._pool or ExpertPool(self.store.library, self._threads)
            self._members += 1
            return self._pool

    def leave(self) -> None:
        with self._lock:
            self._members -= 1
            if self._pool and not self._members:
                self._pool.stop()
                self._pool = None
                while self._pinned:
                    runtime.unpin(self._pinned.popitem()[1].blocks)

    def pin(self, layer: int, gpu: int) -> HostStack:
        """Return a layer's experts, pinned for every GPU if the system allows."""
        stack = self.store.stacks[layer]
        with self._lock:
            if layer in self._pinned or self.is_pageable:
                return stack
            if runtime.pin(stack.blocks, gpu):
                self._pinned[layer] = stack
                return stack
            self.is_pageable = True
        log.warning(
            "The system pins the experts of only %d of %d layers, so the others reach the GPU more "
            "slowly, and so do long prompts. Free some host memory; WSL2 limits pinned memory.",
            len(self._pinned),
            len(self.store.stacks),
        )
        return stack


def upload_experts(
    stack: Stack, host: HostStack, experts: Sequence[int], slots: Sequence[Tensor], staging: Staging
) -> None:
    """Enqueue copies straight from host memory into slots, and their conversion on the GPU.

    If that memory is not pinned, this blocks, so it never runs on the event loop.
    """
    from ....kernels.cuda.ungroup import is_regrouped, ungroup  # Triton may be missing

    blocks = torch.from_numpy(host.blocks)
    for expert, slot in zip(experts, slots, strict=True):
        for start, offset, nbytes, floats in _copies(stack):
            source, target = blocks[expert, start : start + nbytes], slot[offset:]
            if floats:
                _upload_floats(floats, source, target)
            else:
                target[:nbytes].copy_(source, non_blocking=True)
    if slots and any(map(is_regrouped, stack.expert(0))):
        addresses = staging.upload(np.array([slot.data_ptr() for slot in slots], np.int64))
        for weight, offset in zip(*expert_layout(stack), strict=True):
            ungroup(weight, addresses, offset)


@lru_cache(maxsize=1024)
def _copies(stack: Stack) -> list[tuple[int, int, int, Weight | None]]:
    """Each copy's offset on the host and in a slot, its size, and its matrix if that is of floats.

    Most experts take one copy.
    """
    copies: list[tuple[int, int, int, Weight | None]] = []
    start = 0
    for weight, offset in zip(*expert_layout(stack), strict=True):
        nbytes = -(-weight.rows // PANEL) * PANEL * weight.row_bytes
        if weight.type not in QUANTIZED:
            copies.append((start, offset, nbytes, weight))
        elif copies and not copies[-1][3] and offset == copies[-1][1] + copies[-1][2]:
            copies[-1] = (*copies[-1][:2], copies[-1][2] + nbytes, None)
        else:
            copies.append((start, offset, nbytes, None))
        start += nbytes
    return copies


def _upload_floats(weight: Weight, source: Tensor, target: Tensor) -> None:
    """The CPU keeps floats in panels too, and the GPU in rows."""
    panels = target.new_empty(len(source)).copy_(source, non_blocking=True)
    by_row = panels.view(-1, weight.columns, PANEL, weight.row_bytes // weight.columns)
    target[: packed_bytes(weight)].copy_(by_row.transpose(1, 2).flatten()[: packed_bytes(weight)])
