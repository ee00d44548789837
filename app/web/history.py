"""The last few minutes, a sample a second, so that a page opens with its charts filled."""

import asyncio
import time
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from prometheus_client import Counter, Histogram

from ..engine import Engine
from .meters import Meters

SAMPLE_SECONDS = 1.0
SAMPLES = 300


class Sample(NamedTuple):
    time: float
    tokens_per_second: float
    first_token_ms: float | None  # the mean, if any reply began
    loads: list[float]  # of each shard
    has_moved: bool


class History:
    def __init__(self, engine: Engine, meters: Meters) -> None:
        self._engine, self._meters = engine, meters
        self._samples: deque[Sample] = deque(maxlen=SAMPLES)

    def since(self, latest: Sample | None) -> list[Sample]:
        return list(takewhile(lambda each: each is not latest, reversed(self._samples)))[::-1]

    async def record(self) -> None:
        """Runs until cancelled."""
        before, version = self._totals(), 1
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            now = self._totals()
            seconds, tokens, waited, replies = (a - b for a, b in zip(now, before, strict=True))
            before = now
            if live := self._engine._telemetry:
                first = round(1000 * waited / replies, 1) if replies else None
                speed, has_moved = round(tokens / seconds, 1), live.version != version
                self._samples.append(Sample(time.time(), speed, first, live.loads(), has_moved))
                version = live.version

    def _totals(self) -> tuple[float, ...]:
        return (
            time.perf_counter(),
            *_read(self._meters.completion_tokens, "total"),
            *_read(self._meters.first_token, "sum", "count"),
        )


def _read(metric: Counter | Histogram, *suffixes: str) -> list[float]:
    (family,) = metric.collect()
    values = {sample.name: sample.value for sample in family.samples}
    return [values[f"{family.name}_{suffix}"] for suffix in suffixes]
