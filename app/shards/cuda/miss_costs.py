"""Whether an expert that the card lacks is computed on the CPU or uploaded. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

_LEARNING = 1 / 8  # of the way to what was measured
_MOST_SURPRISE = 4.0  # one stall must not look like a slow device
_FORGETTING = 1 / 512  # of the way back to the first guess


@dataclass(frozen=True)
class MissCosts:
    """In seconds for a byte of an expert. The defaults are guesses, for a desktop."""

    upload: float = 1 / 4e9
    first_visit: float = 1 / 20e9  # on the CPU, where it is the wait for memory
    further_visit: float = 1 / 200e9

    def split(self, visits: Mapping[int, int]) -> tuple[list[int], list[int]]:
        """The experts for the CPU, and those to upload. One thread leads both, so costs add."""
        most = 1 + (self.upload - self.first_visit) / self.further_visit
        return [e for e in visits if visits[e] <= most], [e for e in visits if visits[e] > most]

    def after_upload(self, experts: int, nbytes: int, seconds: float) -> MissCosts:
        surprise = _bounded(seconds / (experts * nbytes * self.upload))
        return replace(self, upload=self.upload * surprise**_LEARNING)

    def after_cpu(self, experts: int, visits: int, nbytes: int, seconds: float) -> MissCosts:
        """Each of the two costs learns by its share of the time that was expected."""
        first, further = experts * self.first_visit, (visits - experts) * self.further_visit
        surprise = _bounded(seconds / (nbytes * (first + further)))
        share = first / (first + further)
        return replace(
            self,
            first_visit=self.first_visit * surprise ** (_LEARNING * share),
            further_visit=self.further_visit * surprise ** (_LEARNING * (1 - share)),
        )

    def aged(self) -> MissCosts:
        """A way that is never taken is never measured, so in time it gets another chance."""
        guesses = vars(MissCosts())
        return MissCosts(
            **{name: own * (guesses[name] / own) ** _FORGETTING for name, own in vars(self).items()}
        )


def _bounded(surprise: float) -> float:
    return min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
