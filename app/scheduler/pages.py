"""Handing out page numbers, and counting who holds each."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from ..core.state import NO_PAGE, SLOTS, Capacity, Held, Pool


class Pages:
    """The lowest free page goes first, so host memory is touched only as far as it is needed."""

    def __init__(self, numbers: range) -> None:
        self.count, self._first = len(numbers), numbers.start
        self._holders: dict[int, int] = {}
        self._untouched = numbers.start
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        pages = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self._untouched = self._untouched, self._untouched + count - len(pages)
        pages += range(first, self._untouched)
        self._holders |= dict.fromkeys(pages, 1)
        return pages

    def share(self, pages: Iterable[int]) -> list[int]:
        """Hold them once more."""
        shared = list(pages)
        for page in shared:
            self._holders[page] += 1
        return shared

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page < self._first:  # NO_PAGE
                continue
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
            else:
                heapq.heappush(self._returned, page)

    def in_use(self) -> set[int]:
        return set(self._holders)


class Ledger(dict[Pool, Pages]):
    """The pages of every pool, and the slots if any layer has one."""

    def __init__(self, capacity: Capacity) -> None:
        for pool, count in zip(capacity.pools, capacity.pages, strict=True):
            self[pool] = Pages(range(NO_PAGE + 1, count))
        if capacity.spare_slots:
            self[SLOTS] = Pages(range(capacity.sequences + capacity.spare_slots))

    def share(self, held: Held) -> dict[Pool, list[int]]:
        return {pool: self[pool].share(pages) for pool, pages in held.items()}

    def give_back(self, *holdings: Held) -> None:
        for held in holdings:
            for pool, pages in held.items():
                self[pool].give_back(pages)
