"""Overlap scheduling: the batches in flight, and the sequences that may take a further step before
the host has read their last token."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ..core.batch import Batch, BatchLoad, PendingToken
from ..core.protocols import DeviceTokens
from ..core.sequence import Sequence, SequenceStatus


class PendingTokens:
    """The tokens that batches in flight sample on a GPU, and that no later batch has taken yet.

    A sequence that takes its pending token is *ahead* until the host reads that token. If the token
    ends the reply, the step that took it was in vain, and its result is dropped. The KV that it
    wrote lies beyond the sequence's end, as a rejected draft token's does. Recurrent state has no
    such place, so the GPU leaves it alone when the pending token is a stop token.
    """

    def __init__(self, has_slots: bool, stop_ids: Collection[int]) -> None:
        self.stop_ids = tuple(sorted(stop_ids)) if has_slots else ()  # as in `Batch`
        self._has_slots = has_slots
        self._tokens: dict[Sequence, PendingToken] = {}  # in the order of steps and rows

    def __len__(self) -> int:
        return len(self._tokens)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._tokens

    def add(self, batch: Batch, sequences: Mapping[int, Sequence]) -> None:
        """Offer the tokens of a batch that its last GPU has enqueued."""
        rows = 0
        for chunk in batch.chunks:
            rows += len(chunk.sampling)
            if chunk.draft or not chunk.sampling or chunk.sampling[-1].given is not None:
                continue
            sequence = sequences.get(chunk.sequence)
            if not sequence or sequence.status is not SequenceStatus.RUNNING:
                continue
            is_last = chunk.end + 1 >= len(sequence.request.prompt) + sequence.max_tokens
            if not (is_last or self._needs_host(sequence)):
                self._tokens[sequence] = PendingToken(batch.step, rows - 1)

    def oldest(self, up_to_step: int) -> list[tuple[Sequence, PendingToken]]:
        """The tokens that can be taken from the oldest step that has any, unless it is too new."""
        usable = [pair for pair in self._tokens.items() if not pair[0].is_ahead]
        return [pair for pair in usable if pair[1].step == usable[0][1].step <= up_to_step]

    def remove(self, sequence: Sequence) -> None:
        self._tokens.pop(sequence, None)

    def end_step(self, step: int) -> None:
        """Withdraw the tokens of a step that has ended."""
        if self._tokens:
            self._tokens = {s: token for s, token in self._tokens.items() if token.step > step}

    def changes_state(self, token: int) -> bool:
        """Whether the step that took this pending token has put it into recurrent state."""
        return self._has_slots and token not in self.stop_ids

    def pays(self, running: Iterable[Sequence]) -> bool:
        """Whether a further batch in flight helps at least as many sequences as it holds up.

        A sequence that needs the host misses the batch that is enqueued behind its own.
        """
        return sum(-1 if self._needs_host(s) else 1 for s in running if s.generated) >= 0

    def _needs_host(self, sequence: Sequence) -> bool:
        """A grammar needs each token for its next mask. And the GPU cannot see a stop string, so
        it would take recurrent state past the position at which the next turn resumes."""
        request = sequence.request
        return bool(request.grammar or (self._has_slots and request.stop and request.cache_prompt))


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
