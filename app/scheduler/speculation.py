"""Between a sequence's steps: learn how its last guesses fared, and get the next ones."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection, Container
from dataclasses import dataclass
from itertools import takewhile

from ..core.errors import LayershiftError
from ..core.sequence import Sequence
from ..core.step import Step
from ..decoding.drafter import Drafter
from .pace import Acceptance, Curve, best_count

log = logging.getLogger("layershift")

_MOST_PATIENCE = 32  # tokens between two trials of a drafter that does not pay
_LONGEST_IDLE = 512  # steps for which a cost that rules out even trials is believed


@dataclass
class _Record:
    acceptance: Acceptance
    trial: int | None = None  # a guess that the model is not asked to check
    patience: int = 1
    rest: int = 0


class Speculation:
    def __init__(self, drafter: Drafter, stop_ids: Container[int]) -> None:
        self.drafter, self._stop_ids = drafter, stop_ids
        self.guessed = self.accepted = 0
        self._steps, self._drafts = Curve(slope=0.08), Curve(slope=0.7)
        self._overall = Acceptance()
        self._records: dict[Sequence, _Record] = {}
        self._idle, self._has_warned = 0, False

    def timed(self, step: Step, seconds: float) -> None:
        if step.token_count == len(step.picks):
            self._steps.add(step.token_count, seconds)

    def checked(self, sequence: Sequence, right: int, guessed: int) -> None:
        self.guessed += guessed
        self.accepted += right
        self._overall.add(right, guessed)
        if record := self._records.get(sequence):
            record.acceptance.add(right, guessed)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.drafter.forget(sequence)

    async def guess(self, sequences: Collection[Sequence]) -> None:
        """For those of one step together, so that they share the next one too."""
        # A grammar that is still being asked in a thread cannot be asked about guesses.
        free = (sequence for sequence in sequences if not sequence.matcher or sequence.allowed)
        counts = {sequence: self._count(sequence, len(sequences)) for sequence in free}
        if not (asked := {s: count for s, count in counts.items() if count or self._is_due(s)}):
            self._idle += bool(counts)
            if self._idle > _LONGEST_IDLE:  # it may have been a warm-up, or a hiccup
                self._drafts = Curve(slope=0.7)
            return
        self._idle, started = 0, time.perf_counter()
        found = await asyncio.gather(*(self._ask(s, count or 1) for s, count in asked.items()))
        if total := sum(map(len, found)):
            self._drafts.add(total, time.perf_counter() - started)
        for (sequence, count), guesses in zip(asked.items(), found, strict=True):
            if not (guesses and (record := self._records.get(sequence))):
                continue
            if count:
                self._offer(sequence, guesses)
            else:
                record.trial = guesses[0]

    def _count(self, sequence: Sequence, streams: int) -> int:
        record = self._records.setdefault(sequence, _Record(self._overall.as_prior()))
        if record.trial is not None:
            record.acceptance.add(is_right := record.trial == sequence.tokens[-1], 1)
            record.patience = 1 if is_right else min(2 * record.patience, _MOST_PATIENCE)
            record.trial = None
        most = min(self.drafter.most, sequence.max_tokens - sequence.generated - 1)
        return best_count(record.acceptance.chance, most, streams, self._steps, self._drafts)

    def _is_due(self, sequence: Sequence) -> bool:
        """For a trial. There is none while even perfect guesses would not pay, as under load."""
        record, streams = self._records[sequence], len(self._records)
        record.rest += 1
        is_free = self._drafts.at(1) < 0.01 * self._steps.at(1)
        if not (is_free or record.rest >= record.patience):
            return False
        record.rest = 0
        return bool(best_count(0.9, self.drafter.most, streams, self._steps, self._drafts))

    async def _ask(self, sequence: Sequence, count: int) -> list[int]:
        if sequence not in self._records:  # it has just left, and the drafter has been told
            return []
        try:
            return (await self.drafter.guess(sequence, count))[:count]
        except (LayershiftError, MemoryError) as error:
            if not self._has_warned:
                log.warning("The draft failed, so tokens come one at a time: %s", error)
            self._has_warned = True
            return []

    def _offer(self, sequence: Sequence, guesses: list[int]) -> None:
        """Up to the first that would end the reply, or that its grammar rules out."""
        guesses = list(takewhile(lambda token: token not in self._stop_ids, guesses))
        masks = [sequence.allowed]
        for token in guesses if sequence.matcher else ():
            assert sequence.matcher
            if not (sequence.has_quick_grammar and _allows(masks[-1], token)):
                break
            try:
                masks.append(sequence.matcher.allowed(sequence.generated + len(masks) - 1, [token]))
            except LayershiftError:  # a dead end, which the model may not take
                break
        if sequence.matcher:
            guesses = guesses[: len(masks) - 1]
        sequence.guesses, sequence.guess_masks = guesses, masks[1:]


def _allows(mask: bytes | None, token: int) -> bool:
    return mask is not None and token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
