"""Speculative decoding: how many tokens to draft, from measured acceptance and cost."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from ...core.batch import Batch
from ...core.errors import LayershiftError
from ...core.request import Json
from ...core.sequence import Sequence, SequenceStatus
from ..grammar_masks import GrammarMasks
from ..scheduler import DraftTokens

log = logging.getLogger("layershift")

_MIN_GAIN = 1.05  # the speed-up that drafting must promise
_DECAY = 0.93  # of earlier acceptance counts, at each verification
_MAX_PROBE_INTERVAL = 32  # tokens between two probes of a proposer that does not pay
_MAX_IDLE_STEPS = 512  # after which a cost that rules out even probes is measured again


class DraftStage(Protocol):
    async def __call__(
        self,
        inputs: Mapping[Sequence, list[int]],
        outputs: int = 1,
        passes: int = 1,
        advance: int = 1,
    ) -> dict[Sequence, list[int]]:
        """Run the graph's draft stage for all these sequences together, and return its greedy
        tokens. A sequence that has no room gets none.

        Each input starts at its sequence's last token, and its last `outputs` positions are
        sampled. `passes` and `advance` are as in `Batch`.
        """


class Proposer(Protocol):
    """A source of draft tokens. A bad draft costs only time, since the model verifies it."""

    max_tokens: int  # in one draft

    async def propose(
        self, wanted: Mapping[Sequence, int], run_stage: DraftStage
    ) -> Mapping[Sequence, list[int]]:
        """Draft about so many tokens for each sequence, or leave it out.

        Meanwhile the sequences are idle, and no move commits.
        """

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended."""


class CostCurve:
    """Seconds for n tokens, modelled as level * (1 + slope * (n - 1)).

    The level follows a machine's drift quickly. The slope learns only from changes of n, which
    drift does not imitate, and slowly returns to its initial value so that it is tried again.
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
    """The chance that a draft token is accepted, given that those before it were."""

    accepted: float = 1.4
    verified: float = 2.0

    @property
    def chance(self) -> float:
        return self.accepted / self.verified

    def add(self, accepted: int, drafted: int) -> None:
        self.accepted = _DECAY * self.accepted + accepted
        self.verified = _DECAY * self.verified + min(accepted + 1, drafted)

    def as_prior(self) -> Acceptance:
        """A weak estimate for a new sequence, which may be another kind of text."""
        return Acceptance(0.7 + self.chance, 2.0)


def best_draft_length(
    chance: float, limit: int, streams: int, step: CostCurve, draft: CostCurve
) -> int:
    """The draft length that gives most tokens a second, if every stream of a batch uses it."""
    if not step.level:
        return 0
    best, fastest, expected = 0, _MIN_GAIN / step.at(streams), 1.0
    for count in range(1, limit + 1):
        expected += chance**count
        speed = expected / (step.at(streams * (count + 1)) + draft.at(streams * count))
        if speed > fastest:
            best, fastest = count, speed
    return best


@dataclass
class _DraftState:
    """While drafting does not pay, a *probe* keeps the acceptance up to date: one draft token that
    is not verified in a batch, but compared with the token that the model then samples."""

    acceptance: Acceptance
    probe: int | None = None
    probe_interval: int = 1
    since_probe: int = 0


class SpeculativeController:
    """Owns every sequence's draft tokens, and adapts the draft length so that it never slows one.

    The engine loop calls `propose` after each batch, and passes `drafts` to the scheduler.
    """

    def __init__(self, proposer: Proposer, stop_ids: Container[int]) -> None:
        self.proposer, self._stop_ids = proposer, stop_ids
        self.drafts: dict[Sequence, DraftTokens | None] = {}  # None while the proposer works
        self.is_drafting = True  # if not, steps may overlap, since no draft would pay
        self._drafted = self._accepted = 0
        self._step_cost, self._draft_cost = CostCurve(slope=0.08), CostCurve(slope=0.7)
        self._overall = Acceptance()
        self._states: dict[Sequence, _DraftState] = {}
        self._idle_steps, self._has_warned = 0, False

    def status(self) -> Json:
        return {"guessed": self._drafted, "accepted": self._accepted}

    def record_time(self, batch: Batch, seconds: float) -> None:
        if batch.token_count == len(batch.sampling):  # it has no prefill
            self._step_cost.add(batch.token_count, seconds)

    def record_acceptance(self, sequence: Sequence, accepted: int, drafted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted
        self._overall.add(accepted, drafted)
        if state := self._states.get(sequence):
            state.acceptance.add(accepted, drafted)

    def remove(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self.drafts.pop(sequence, None)
        self.proposer.remove(sequence)

    async def propose(
        self, updated: Iterable[Sequence], masks: GrammarMasks, run_stage: DraftStage
    ) -> None:
        """Draft for the sequences of one batch together, so that they share the next batch too."""
        sequences = [s for s in updated if s.status is SequenceStatus.RUNNING and s.is_decoding]
        # A grammar that is at work in a thread cannot be asked about draft tokens.
        lengths = {s: self._length(s, len(sequences)) for s in sequences if masks.is_ready(s)}
        if lengths:
            self.is_drafting = any(lengths.values()) or self._could_pay()
        idle = [s for s in sequences if s.unscheduled]  # the others have their next step already
        self.drafts |= dict.fromkeys(idle)
        try:
            found = await self._collect(lengths, run_stage)
        finally:
            for sequence in idle:
                self.drafts.pop(sequence, None)
        for sequence, tokens in found.items():
            if not (tokens and (state := self._states.get(sequence))):
                continue
            if lengths[sequence]:
                going_on = list(takewhile(lambda token: token not in self._stop_ids, tokens))
                allowed = masks.check_draft(sequence, going_on)
                self.drafts[sequence] = DraftTokens(len(sequence.tokens), *allowed)
            else:
                state.probe = tokens[0]

    def _length(self, sequence: Sequence, streams: int) -> int:
        state = self._states.setdefault(sequence, _DraftState(self._overall.as_prior()))
        if state.probe is not None:
            state.acceptance.add(is_right := state.probe == sequence.tokens[-1], 1)
            backed_off = min(2 * state.probe_interval, _MAX_PROBE_INTERVAL)
            state.probe, state.probe_interval = None, 1 if is_right else backed_off
        limit = min(self.proposer.max_tokens, sequence.max_tokens - sequence.generated - 1)
        chance = state.acceptance.chance
        return best_draft_length(chance, limit, streams, self._step_cost, self._draft_cost)

    async def _collect(
        self, lengths: dict[Sequence, int], run_stage: DraftStage
    ) -> dict[Sequence, list[int]]:
        """Ask the proposer for each draft and each probe that is due, and time it."""
        asked = [s for s, n in lengths.items() if s.unscheduled and (n or self._is_probe_due(s))]
        if not asked:
            self._idle_steps += bool(lengths)
            if self._idle_steps > _MAX_IDLE_STEPS:  # the measurement may have been a warm-up
                self._draft_cost = CostCurve(slope=0.7)
            return {}
        self._idle_steps, started = 0, time.perf_counter()
        found = await self._ask({s: lengths[s] or 1 for s in asked}, run_stage)
        if total := sum(map(len, found.values())):
            self._draft_cost.add(total, time.perf_counter() - started)
        return found

    def _is_probe_due(self, sequence: Sequence) -> bool:
        state = self._states[sequence]
        state.since_probe += 1
        is_free = self._draft_cost.at(1) < 0.01 * self._step_cost.at(1)
        if not (is_free or state.since_probe >= state.probe_interval):
            return False
        state.since_probe = 0
        return bool(self._step_cost.level) and self._could_pay()

    def _could_pay(self) -> bool:
        """Whether very good drafts would pay. Under heavy load they do not, and nothing probes."""
        costs = self._step_cost, self._draft_cost
        return not self._step_cost.level or bool(
            best_draft_length(0.9, self.proposer.max_tokens, len(self._states), *costs)
        )

    async def _ask(
        self, wanted: Mapping[Sequence, int], run_stage: DraftStage
    ) -> dict[Sequence, list[int]]:
        try:
            found = await self.proposer.propose(wanted, run_stage)
            return {sequence: tokens[: wanted[sequence]] for sequence, tokens in found.items()}
        except (LayershiftError, MemoryError) as error:
            if not self._has_warned:
                log.warning("The draft failed, so tokens come one at a time: %s", error)
            self._has_warned = True
            return {}
