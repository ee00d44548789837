"""How slow each shard is now, against its probed speed: one figure, from timings and readings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

_MEMORY_SAMPLES = 240  # of a shard's usual pace, so that noise moves nothing
_PROBE_SAMPLES = 12  # what the probe counts for, so that one short request decides nothing
_SETTLING_SAMPLES = 6
_QUICK, _CALM = 0.4, 0.2  # smoothing: for crowding, which is exact, and for pace, which is noisy
_ALONE = 0.01  # and for a shard's own past
_JUMP, _THROTTLED_JUMP = 1.5, 1.1  # a slowdown this large is believed at once
_QUIET = 0.15  # utilization below this is nobody


@dataclass(frozen=True)
class Sample:
    """What one shard showed since the last look. Times are sums over its steps."""

    seconds: float = 0
    own_seconds: float = 0
    predicted: float = 0  # at its probed speed
    rivals: float | None = None  # other programs' utilization, known only while it is idle
    throttled: tuple[str, ...] = ()


@dataclass(eq=False)
class Estimate:
    usual: float = 1.0  # slow to change: the cost model's error for this device
    excess: float = 1.0  # a sudden slowdown in its timings: throttling, or a rival on a GPU
    crowding: float = 1.0  # wall time over our time on its cores
    rivals: float = 0.0
    throttled: tuple[str, ...] = ()
    pace: float | None = None  # own over predicted seconds lately, under the present layout
    samples: int = 0
    recent_samples: int = 0  # under the present layout

    def ran(self, pace: float, crowding: float) -> None:
        self.samples += 1
        self.recent_samples = self.recent_samples + 1 if self.pace else 1
        self.pace = _toward(self.pace or pace, pace, max(_CALM, 1 / self.recent_samples))
        self.crowding = _toward(max(self.crowding, self.expected_crowding), crowding)
        self.rivals = 0

    def idled(self, rivals: float) -> None:
        was_crowded = self.rivals > 2 * _QUIET
        self.rivals = _toward(self.rivals, rivals * (rivals > _QUIET))
        self.crowding = _toward(self.crowding, 1)
        if was_crowded and self.rivals <= 2 * _QUIET:
            self.excess = 1.0  # the rival that its timings showed has left

    @property
    def slowness(self) -> float:
        return self.usual * max(self.excess * self.crowding, self.expected_crowding)

    @property
    def expected_crowding(self) -> float:
        """A rival that has a device to itself while we idle leaves us half of it once we run."""
        return 1 / (1 - self.rivals / 2)

    def cause(self) -> str | None:
        if self.excess > 1 and self.throttled:
            return f"is throttled ({', '.join(self.throttled)})"
        if self.crowding > 1.2 or self.rivals > 0.3:
            return "is shared with another program"
        return f"has become {self.excess:.1f} times slower" if self.excess > 1 else None


class Estimates:
    """Shards are judged against each other, so an error common to all of them moves nothing."""

    def __init__(self, shards: int) -> None:
        self.shards = [Estimate() for _ in range(shards)]
        self._scale = 1.0
        self._steady_samples = 0

    def slowness(self) -> list[float]:
        return [self._scale * shard.slowness for shard in self.shards]

    def measured(self) -> list[float | None]:
        """Wall over predicted seconds, just as the steps showed it."""
        return [shard.pace and shard.pace * shard.crowding for shard in self.shards]

    def forget_paces(self) -> None:
        """They belong to a layout."""
        self._steady_samples = 0
        for shard in self.shards:
            shard.pace = None

    def probed(self, shard: int, slowdown: float) -> None:
        """An empty shard gives no timings; this is its probe's time over its first one's."""
        self.shards[shard].excess = slowdown if slowdown > _JUMP else 1.0

    def observe(self, samples: Sequence[Sample], is_steady: bool) -> None:
        """`is_steady`: steps are of the size that they have been."""
        paces, self._steady_samples = {}, self._steady_samples * is_steady
        for shard, sample in zip(self.shards, samples, strict=True):
            shard.throttled = sample.throttled
            if sample.predicted:
                paces[shard] = sample.own_seconds / sample.predicted
                shard.ran(paces[shard], crowding=max(1, sample.seconds / sample.own_seconds))
            elif sample.rivals is not None:
                shard.idled(sample.rivals)
        if paces:
            self._find_excess({s: s.pace / s.usual for s in self.shards if s.pace})
            self._learn_usual({s: pace / s.usual for s, pace in paces.items() if s.excess == 1})

    def _find_excess(self, relative: dict[Estimate, float]) -> None:
        # Others only ever slow a device down, so the quicker half shows the common pace.
        common = geometric_mean(sorted(relative.values())[: max(1, len(relative) // 2)])
        self._steady_samples += 1
        # A shard that runs alone has only its own past to be held against.
        is_alone = len(relative) == 1 and self._steady_samples > _SETTLING_SAMPLES
        if is_alone:
            common = self._scale
        for shard, pace in relative.items():
            bar = _THROTTLED_JUMP if shard.throttled else _JUMP
            bar = bar**0.5 if shard.excess > 1 else bar
            is_sure = shard.excess > 1 or shard.recent_samples > _SETTLING_SAMPLES
            is_jump = is_sure and pace / common > bar
            shard.excess = pace / common if is_jump else 1.0
        if steady := [pace for shard, pace in relative.items() if shard.excess == 1]:
            rate = _ALONE if is_alone else 1
            self._scale = _toward(self._scale, geometric_mean(steady), rate)

    def _learn_usual(self, relative: dict[Estimate, float]) -> None:
        for shard, pace in relative.items():
            weight = 1 / min(_PROBE_SAMPLES + shard.samples, _MEMORY_SAMPLES)
            shard.usual *= (pace / geometric_mean(relative.values())) ** weight


def _toward(old: float, new: float, rate: float = _QUICK) -> float:
    return old + rate * (new - old)
