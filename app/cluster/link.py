"""The cost of a link, from the calls that cross it anyway."""

from __future__ import annotations

from collections import deque

from ..core.speed import Link

LARGE = 256 << 10  # bytes of a call that show the link's bandwidth
_SMALL = 32 << 10  # and of one that shows its latency


class LinkMeter:
    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=16)
        self._large: deque[tuple[int, float]] = deque(maxlen=8)

    def add(self, nbytes: int, seconds: float) -> None:
        """Both ways together, and without the time that the node spent on it."""
        if nbytes <= _SMALL:
            self._latencies.append(seconds)
        elif nbytes >= LARGE:
            self._large.append((nbytes, seconds))

    def read(self) -> Link:
        latency = _typical(list(self._latencies))
        return Link(latency, _typical([(s - latency) / nbytes for nbytes, s in self._large]))


def _typical(samples: list[float]) -> float:
    """The lower quartile: a call that queued behind another says little about the link."""
    return max(1e-12, sorted(samples or [0])[len(samples) // 4])
