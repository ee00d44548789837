"""Computed tokens, and how much of them another sequence can resume from."""

from __future__ import annotations

import bisect
import heapq
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..core.snapshot import Snapshot
from ..core.state import SLOTS, Held, Pool

Tokens = bytes | bytearray  # little-endian uint32

_MOST_CANDIDATES = 64
_QUICK_TOKENS = 64


@dataclass(eq=False)
class Prefix:
    """A snapshot on the devices. Its pages may be shared with others, and with sequences."""

    tokens: bytes
    history: dict[Pool, list[int]]  # of the pools that keep all
    checkpoints: dict[int, Held]  # of the others, by position
    essential: int  # as in `Snapshot`
    last_step: int
    scope: str
    created: float = field(default_factory=time.time)
    is_lost: bool = False  # a step that it comes from has failed

    @property
    def token_count(self) -> int:
        return len(self.tokens) // 4


Source = TypeVar("Source", Prefix, Snapshot)


class Point(NamedTuple):
    """Where a sequence can resume."""

    position: int = 0
    checkpoint: int = 0  # the one to take windows and slots from


def common_length(a: Tokens, b: Tokens) -> int:
    count = min(len(a), len(b)) // 4
    # A request makes hundreds of these calls, and most pairs part before NumPy would have begun.
    head = 4 * min(count, _QUICK_TOKENS)
    if bits := int.from_bytes(a[:head], "little") ^ int.from_bytes(b[:head], "little"):
        return ((bits & -bits).bit_length() - 1) // 32
    if count <= _QUICK_TOKENS:
        return count
    differing = np.frombuffer(a, np.uint32, count) != np.frombuffer(b, np.uint32, count)
    return first if differing[first := int(differing.argmax())] else count


def resume(pools: Collection[Pool], checkpoints: Iterable[int], limit: int) -> Point:
    """The latest point up to `limit`. A checkpoint also serves the positions before it whose
    windows start on the same page. So with no window and no slot, the last serves them all."""
    best = Point()
    for at in checkpoints:
        if at <= limit:
            best = max(best, Point(at, at))
        elif SLOTS not in pools and all(p.first_page(at) == p.first_page(limit) for p in pools):
            return Point(limit, at)
    return best


def covers(pools: Collection[Pool], new: Prefix | Snapshot, old: Prefix | Snapshot) -> bool:
    """Whether little is lost with `old`: at most a reply that its conversation did not keep."""
    common = common_length(new.tokens, old.tokens)

    def reaches(position: int) -> bool:
        return position <= common and resume(pools, new.checkpoints, position).position == position

    return reaches(old.essential) or (new.essential >= old.token_count and reaches(old.token_count))


class Index(Generic[Source]):
    """Sorted by scope and then by tokens, so those that share most with a prompt lie around it."""

    def __init__(self) -> None:
        self._scopes: dict[str, list[Source]] = {}

    def add(self, source: Source) -> None:
        bisect.insort(self._scopes.setdefault(source.scope, []), source, key=_tokens_of)

    def remove(self, source: Source) -> None:
        own = self._scopes[source.scope]
        del own[own.index(source, bisect.bisect_left(own, _tokens_of(source), key=_tokens_of))]
        if not own:
            del self._scopes[source.scope]

    def near(self, tokens: Tokens, scope: str) -> Iterator[tuple[int, Source]]:
        """(tokens in common, source) within the scope, the most first."""
        own = self._scopes.get(scope, [])
        middle = bisect.bisect(own, tokens, key=_tokens_of)
        before = own[max(0, middle - _MOST_CANDIDATES) : middle]
        sides = (
            ((common_length(tokens, source.tokens), source) for source in side)
            for side in (reversed(before), own[middle : middle + _MOST_CANDIDATES])
        )
        return islice(heapq.merge(*sides, key=lambda pair: -pair[0]), _MOST_CANDIDATES)


def _tokens_of(source: Prefix | Snapshot) -> Tokens:
    return source.tokens
