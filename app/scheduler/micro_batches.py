"""Choosing, by measurement, among how many batches in flight the decoding sequences are divided.

More batches keep more shards busy, but each reads the weights again. Which wins depends on what
the shards share, such as a memory bus, and no probe of a single device shows that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median

from ..core.sequence import Sequence

# A round gives every sequence one step.
ROUNDS = 5  # whose median speed is compared
_MAX_WAIT = 512  # rounds between two trials
_MARGIN = 1.03


@dataclass
class _Search:
    """A hill climb for one number of sequences. It tries a neighbour ever more rarely."""

    best: int
    most: int
    trial: int | None = None
    direction: int = -1
    wait: int = ROUNDS
    rounds: int = 0  # since the last trial began or ended
    to_beat: float = 0
    speeds: deque[float] = field(default_factory=lambda: deque(maxlen=ROUNDS))

    @property
    def count(self) -> int:
        return self.trial or self.best

    def record(self, speed: float) -> None:
        self.speeds.append(speed)
        self.rounds += 1
        if not self.trial and self.rounds >= self.wait:
            if not 1 <= self.best + self.direction <= self.most:
                self.direction *= -1
            self.trial, self.rounds = self.best + self.direction, 0
            self.to_beat = _MARGIN * median(self.speeds)
        elif self.trial and self.rounds == ROUNDS:
            if median(self.speeds) > self.to_beat:
                self.best, self.wait = self.trial, ROUNDS
            else:
                self.direction, self.wait = -self.direction, min(4 * self.wait, _MAX_WAIT)
            self.trial, self.rounds = None, 0


class MicroBatchTuner:
    """Owns the number of batches in flight for one layout. It has no clock of its own."""

    def __init__(self, stages: int, can_overlap: bool) -> None:
        # One batch more than shards hides the host and the links, unless overlap already does.
        self._stages, self._most = stages, stages + (not can_overlap)
        self._searches: dict[int, _Search] = {}
        self._setting = 0, 0  # the sequences and the batches of the round in hand
        self._started: float | None = None  # None in the round after a change, which is not timed
        self._steps = self._tokens = 0

    def count(self, running: Collection[Sequence]) -> int:
        """The batches to keep in flight. A prompt is pipelined through all shards."""
        search = self._search(running)
        return search.count if search else self._stages

    def record(self, running: Collection[Sequence], steps: int, tokens: int, now: float) -> None:
        """Count a batch that has ended, in which `steps` sequences received `tokens`."""
        search = self._search(running)
        setting = (len(running), search.count) if search else (0, 0)
        if not search or setting != self._setting:
            self._setting, self._started, self._steps, self._tokens = setting, None, 0, 0
            return
        self._steps, self._tokens = self._steps + steps, self._tokens + tokens
        if self._steps >= len(running):
            if self._started is not None:
                search.record(self._tokens / (now - self._started))
            self._started, self._steps, self._tokens = now, 0, 0

    def _search(self, running: Collection[Sequence]) -> _Search | None:
        streams = len(running)
        if self._stages < 2 or streams < 2 or not all(each.is_decoding for each in running):
            return None
        if streams not in self._searches:
            nearest = min(self._searches, key=lambda known: abs(known - streams), default=None)
            best = self._searches[nearest].best if nearest else self._stages
            self._searches[streams] = _Search(min(best, streams), min(self._most, streams))
        return self._searches[streams]
