"""The batches in flight: their tasks, their tokens on a GPU, and the time that each has taken."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.batch import Batch, BatchLoad
from ..core.protocols import DeviceTokens


@dataclass
class _Step:
    batch: Batch
    task: asyncio.Task[None]
    tokens: DeviceTokens | None = None  # once its last GPU has enqueued it
    started: float = field(default_factory=time.perf_counter)


class InFlightSteps:
    """The engine loop's record of the batches that it has started, the oldest first.

    With overlap scheduling, a batch may only be queued: behind one batch for each shard, or behind
    the batch whose tokens it takes. Its time and its load count only from when that one ends.
    """

    def __init__(self) -> None:
        self._steps: dict[int, _Step] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        return (step.batch for step in self._steps.values())

    def add(self, batch: Batch, task: asyncio.Task[None]) -> None:
        self._steps[batch.step] = _Step(batch, task)

    def set_tokens(self, batch: Batch, tokens: DeviceTokens) -> None:
        self._steps[batch.step].tokens = tokens

    def tokens_for(self, batch: Batch) -> DeviceTokens | None:
        """The tokens of a new batch's source step, if it has one."""
        return None if batch.source_step is None else self._steps[batch.source_step].tokens

    @property
    def is_oldest_enqueued(self) -> bool:
        return next(iter(self._steps.values())).tokens is not None

    def stop_clock(self, batch: Batch, depth: int) -> float:
        """Return the seconds that a batch took, and start the clock of those queued behind it."""
        now = time.perf_counter()
        for place, later in enumerate(self._steps.values()):
            if later.batch is not batch and (
                place >= depth or later.batch.source_step == batch.step
            ):
                later.started = now
        return now - self._steps[batch.step].started

    def remove(self, batch: Batch) -> None:
        del self._steps[batch.step]

    def load(self, depth: int) -> BatchLoad | None:
        """The size of all batches that are not just queued, if there are any."""
        active = [batch for batch in self if batch.source_step not in self._steps][:depth]
        return BatchLoad.without_drafts(active) if active else None

    async def wait(self, up_to_step: float = math.inf, timeout: float | None = None) -> None:
        """Wait for the batches that are in flight now."""
        if tasks := [step.task for number, step in self._steps.items() if number <= up_to_step]:
            await asyncio.wait(tasks, timeout=timeout)
