"""An expert that the CPU computes would never reach the card's cache. These bring the hot ones."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future

from ...core.experts import ExpertKey
from ..experts.cache import ExpertCache, Fill
from .slots import Slot

BREAKS_EACH = 4  # between two promotions at least, which bounds their share of a step
_MARGIN = 1.0  # of worth: twice the use of what it displaces, or two would keep changing places


class Promotions:
    """One at a time, which the store's threads read while steps go on. Hold the cache's lock."""

    def __init__(self, cache: ExpertCache[Slot], fill: Fill[Slot]) -> None:
        assert cache.supply.store
        self._cache, self._store, self._fill = cache, cache.supply.store, fill
        self._pending: tuple[ExpertKey, Future[memoryview]] | None = None
        self._breaks = 0

    def consider(self, layer: int, misses: list[int]) -> None:
        if self._pending or self._breaks < BREAKS_EACH:
            return
        worth = self._cache.supply.usage.worth[layer]
        key = ExpertKey(layer, max(misses, key=worth.__getitem__))
        if worth[key.expert] > self._cache.least_worth(layer) + _MARGIN:
            self._pending, self._breaks = (key, self._store.lease([key])[0]), 0

    def advance(self) -> None:
        """At each break, while the card works towards it."""
        self._breaks += 1
        if self._pending and self._pending[1].done():
            key, read = self._pending
            try:
                self._cache.admit(key, self._cache.supply.bytes_of(key.layer, read), self._fill)
            finally:
                self.retain(())

    def retain(self, layers: Collection[int]) -> None:
        if self._pending and (key := self._pending[0]).layer not in layers:
            self._pending = None
            self._store.release([key])
