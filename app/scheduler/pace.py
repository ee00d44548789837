"""How many guesses pay, from measured acceptance and cost."""

from __future__ import annotations

import math
from dataclasses import dataclass

_WORTH = 1.05  # the gain that guessing must promise
_FADE = 0.93  # of what earlier guesses count for, at each check


class Curve:
    """Seconds for n items, as level * (1 + slope * (n - 1)).

    The level follows a machine's drift quickly. The slope learns only from changes of n, which
    drift does not imitate, and slowly returns to its first guess so that it is tried again.
    """

    def __init__(self, slope: float) -> None:
        self.level, self.slope, self._first_slope = 0.0, slope, slope
        self._usual_share = 0.0

    def at(self, n: float) -> float:
        return self.level * (1 + self.slope * (n - 1)) if n else 0.0

    def add(self, n: int, seconds: float) -> None:
        growth = 1 + self.slope * (n - 1)
        share, seconds = 1 - 1 / growth, max(seconds, 1e-9)
        if not self.level:
            self.level, self._usual_share = seconds / growth, share
        error = max(-0.5, min(0.5, math.log(seconds / self.at(n))))
        self.level *= math.exp(0.3 * error)
        self.slope *= math.exp(2 * error * (share - self._usual_share))
        self.slope = min(2, self.slope * (self._first_slope / self.slope) ** 0.002)
        self._usual_share += 0.3 * (share - self._usual_share)


@dataclass
class Acceptance:
    """The chance that a guess is right if those before it were."""

    right: float = 1.4
    checked: float = 2.0

    @property
    def chance(self) -> float:
        return self.right / self.checked

    def add(self, right: int, guessed: int) -> None:
        self.right = _FADE * self.right + right
        self.checked = _FADE * self.checked + min(right + 1, guessed)

    def as_prior(self) -> Acceptance:
        """For a new sequence, which may be another kind of text."""
        return Acceptance(0.7 + self.chance, 2.0)


def best_count(chance: float, most: int, streams: int, step: Curve, draft: Curve) -> int:
    """The guesses that give most tokens a second, if each of a step's streams makes as many."""
    if not step.level:
        return 0
    best, fastest, expected = 0, _WORTH / step.at(streams), 1.0
    for count in range(1, most + 1):
        expected += chance**count
        speed = expected / (step.at(streams * (count + 1)) + draft.at(streams * count))
        if speed > fastest:
            best, fastest = count, speed
    return best
