"""Handing out the page numbers of one pool."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from ..core.state import NO_PAGE


class Pages:
    """The lowest free page goes first, so host memory is touched only as far as it is needed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._untouched = NO_PAGE + 1
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self._count - self._untouched + len(self._returned)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        pages = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self._untouched = self._untouched, self._untouched + count - len(pages)
        return [*pages, *range(first, self._untouched)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                heapq.heappush(self._returned, page)

    def in_use(self) -> set[int]:
        return set(range(NO_PAGE + 1, self._untouched)).difference(self._returned)
