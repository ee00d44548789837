"""A CPU lane's experts."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from ...core.experts import ExpertKey
from ...kernels.cpu.library import Library
from ...kernels.cpu.weights import (
    CachedStack,
    ExpertSlot,
    HostStack,
    allocate_slots,
    fill_slots,
    read_slots,
)
from ...stores.experts.disk import DiskStore
from .cache import ExpertCache, Wave
from .host import HostStore
from .supply import Supply
from .usage import Counts


class CpuExperts:
    def __init__(self, supply: Supply, library: Library | None) -> None:
        self.cache = ExpertCache(supply, allocate_slots)
        self._supply, self._library = supply, library

    def load(self, layer: int) -> HostStack | CachedStack:
        """Blocks. What is in host memory already needs no cache."""
        supply, fill = self._supply, partial(fill_slots, self._library)
        if isinstance(supply.store, HostStore):
            return supply.store.stacks[layer]

        def waves(
            visits: Counts, tokens: int, team: Any
        ) -> Generator[tuple[Wave[ExpertSlot], bool], None, None]:
            def fetch(keys: list[ExpertKey], slots: list[ExpertSlot]) -> bool:
                read = partial(read_slots, self._library, team, stack, slots)
                assert isinstance(supply.store, DiskStore)
                return supply.store.read_with(keys, read)

            can_fetch = team and isinstance(supply.store, DiskStore)
            return self.cache.waves(
                layer, visits, tokens, partial(fill, team), fetch if can_fetch else None
            )

        self.cache.add(layer, partial(fill, None))
        stack = supply.stacks[layer]
        return CachedStack(stack, self._library, np.zeros(stack.count, np.uintp), waves)
