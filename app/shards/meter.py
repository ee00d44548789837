"""How a lane has spent its time lately."""

from __future__ import annotations

import time
from collections import deque
from itertools import islice, takewhile

from ..core.speed import Load, Timing
from ..core.step import Step

_WINDOW_SECONDS = 2.0


class Meter:
    def __init__(self) -> None:
        self.probed = Timing(Load(), range(0), 0, 0)  # the latest step that was a probe
        self._recent: deque[tuple[float, Timing]] = deque(maxlen=4096)  # with when each ended
        self._unread: deque[Timing] = deque(maxlen=256)

    def add(
        self, step: Step, layers: range, seconds: float, own_seconds: float | None = None
    ) -> None:
        """From any thread, before a step's tokens are handed on. Waiting is not counted."""
        timing = Timing(Load.of([step]), layers, seconds, min(seconds, own_seconds or seconds))
        if step.is_probe:
            self.probed = timing
        elif step.stage == "model":
            self.note(timing)

    def note(self, timing: Timing) -> None:
        """Of a step that has just ended."""
        self._recent.append((time.monotonic(), timing))
        self._unread.append(timing)

    def take(self) -> list[Timing]:
        """Those since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def latest(self, count: int) -> list[tuple[float, Timing]]:
        """With when each ended, the oldest first."""
        return list(islice(reversed(self._recent.copy()), count))[::-1]

    def busy(self) -> float:
        """The share of the last moments in which a step ran."""
        since = time.monotonic() - _WINDOW_SECONDS
        recent = takewhile(lambda entry: entry[0] > since, reversed(self._recent.copy()))
        spent = sum(min(t.seconds, end - since) for end, t in recent)
        return min(1.0, spent / _WINDOW_SECONDS)

    def layer_ms(self) -> float | None:
        """The median of the latest steps' time per layer."""
        latest = sorted(t.seconds / len(t.layers) for _, t in self.latest(15))
        return 1000 * latest[len(latest) // 2] if latest else None
