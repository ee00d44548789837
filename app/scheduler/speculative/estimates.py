"""What a draft is expected to cost and to gain, and the draft length that follows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MIN_GAIN = 1.05  # the speed-up that drafting must promise
_NEGLIGIBLE = 0.02  # the chance of a draft token after which no further one is considered
_MAX_SCALE = 25.0
_KNOWN_TOKENS = 64  # beyond which a cost grows by its slope alone
_OUTLIER = 4  # a time this many times below the estimate shows that the estimate was a warm-up
_DECAY, _OVERALL_DECAY = 0.93, 0.998  # at each step: of a sequence's counts, and of everyone's
_PRIOR_WEIGHT, _OVERALL_WEIGHT = 2, 6  # the draft tokens that each kind of prior counts for


class CostCurve:
    """Seconds for n tokens, modelled as level * (1 + scale * extra(n)).

    `extra` is what more tokens are expected to add, as a share of one token's time. The level
    follows a machine's drift quickly. The scale learns only from changes of n, which drift does not
    imitate, and slowly returns to 1 so that it is tried again.
    """

    def __init__(self, slope: float) -> None:
        """Each further token is expected to add `slope`."""
        self.level, self._scale, self._slope = 0.0, 1.0, slope
        self._extra = [slope * more for more in range(_KNOWN_TOKENS)]  # for 1, 2, 3 tokens and on
        self._usual_share = 0.0

    def expect(self, growth: Mapping[int, float]) -> None:
        """Expect at least these multiples of one token's time, given for ascending counts from 1.

        In a mixture, the first few tokens each bring experts of their own, and later ones share
        them. No slope describes that.
        """
        more = np.arange(_KNOWN_TOKENS)
        extra = np.interp(1 + more, list(growth), list(growth.values())) - 1
        self._extra = np.maximum(extra, self._slope * more).tolist()

    def growth(self, n: int) -> float:
        """The time of n tokens, as a multiple of one token's."""
        known = min(n, _KNOWN_TOKENS)
        return 1 + self._scale * (self._extra[known - 1] + self._slope * (n - known))

    def multiples(self, n: int, count: int) -> list[float]:
        """`growth` of n, 2n, 3n and so on. Every step asks for it, so it takes a shortcut."""
        if n * count > _KNOWN_TOKENS:
            return [self.growth(n * times) for times in range(1, 1 + count)]
        scale = self._scale
        return [1 + scale * extra for extra in self._extra[n - 1 : n * count : n]]

    def add(self, n: int, seconds: float) -> None:
        growth = self.growth(n)
        share, seconds = 1 - 1 / growth, max(seconds, 1e-9)
        if not self.level or _OUTLIER * seconds < self.level:
            self.level, self._usual_share = seconds / growth, share
        error = max(-0.5, min(0.5, math.log(seconds / (self.level * growth))))
        self.level *= math.exp(0.3 * error)
        self._scale *= math.exp(2 * error * (share - self._usual_share))
        self._scale = min(_MAX_SCALE, self._scale**0.998)
        self._usual_share += 0.3 * (share - self._usual_share)


@dataclass
class Acceptance:
    """The chance that a proposer's draft token is right, given that those before it were.

    Its counts fade, and it then returns to its prior. A sequence's prior is the proposer's
    acceptance over all sequences, which has a longer memory, and a number as its own prior.
    """

    prior: Acceptance | float
    right: float = 0
    compared: float = 0

    @property
    def chance(self) -> float:
        prior, weight = self.prior, _PRIOR_WEIGHT
        if isinstance(prior, Acceptance):
            prior, weight = prior.chance, _OVERALL_WEIGHT
        return (self.right + weight * prior) / (self.compared + weight)

    def add(self, right: int, compared: int) -> None:
        self.right, self.compared = self.right + right, self.compared + compared
        if isinstance(self.prior, Acceptance):
            self.prior.add(right, compared)

    def fade(self, steps: int) -> None:
        decay = (_DECAY if isinstance(self.prior, Acceptance) else _OVERALL_DECAY) ** steps
        self.right, self.compared = decay * self.right, decay * self.compared


class Offer(NamedTuple):
    """What one proposer could draft for one sequence."""

    chance: float
    times: Sequence[float]  # of a step with its draft, in any unit, by the draft's length from 0


def best_draft(offers: Sequence[Offer]) -> tuple[int, int]:
    """The index of the offer and the draft length that give most tokens a second.

    The length is 0 if no draft is worth its risk.
    """
    best, fastest = (0, 0), _MIN_GAIN
    for index, (chance, times) in enumerate(offers):
        expected = survival = 1.0
        for length in range(1, len(times)):
            survival *= chance
            expected += survival
            if (speed := expected * times[0] / times[length]) > fastest:
                best, fastest = (index, length), speed
            elif survival < _NEGLIGIBLE:
                break
    return best
