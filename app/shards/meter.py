"""How a lane has spent its time lately."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

_WINDOW_SECONDS = 2.0


class Timing(NamedTuple):
    ended: float  # by time.monotonic
    seconds: float
    tokens: int
    layers: int


class Meter:
    def __init__(self) -> None:
        self._timings: deque[Timing] = deque(maxlen=4096)

    def add(self, seconds: float, tokens: int, layers: int) -> None:
        """From any thread."""
        self._timings.append(Timing(time.monotonic(), seconds, tokens, layers))

    def busy(self) -> float:
        """The share of the last moments in which a step ran."""
        since = time.monotonic() - _WINDOW_SECONDS
        spent = sum(
            min(t.seconds, t.ended - since) for t in self._timings.copy() if t.ended > since
        )
        return min(1.0, spent / _WINDOW_SECONDS)

    def layer_ms(self) -> float | None:
        """The median of the latest steps' time per layer."""
        latest = sorted(t.seconds / t.layers for t in list(self._timings)[-15:])
        return 1000 * latest[len(latest) // 2] if latest else None
