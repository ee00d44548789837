"""Speculative decoding: who drafts for each sequence, and how many tokens."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import NamedTuple, Protocol

from ...core.batch import Batch
from ...core.errors import LayershiftError
from ...core.request import Json
from ...core.sequence import Sequence, SequenceStatus
from ..batching import DraftTokens
from ..grammar_masks import GrammarMasks
from .estimates import Acceptance, CostCurve, Offer, best_draft
from .lookup import NGRAMS, Match, NgramKind, look_up

log = logging.getLogger("layershift")

_VERY_GOOD = 0.9  # a chance. If even such drafts would not pay, none is made or probed
_PROBE_SHARE = 0.005  # of the steps' time that probes may take
_MAX_PROBE_CREDIT = 1.5  # in steps. It lets a proposer recover from a run of bad luck
_MIN_PROBE_PRICE = 0.1  # in steps, since even the quickest probe interrupts overlap scheduling
_UNTIMED_DRAFT = 0.2  # in steps: a draft token's time, until that has been measured
_MAX_REST = 24  # steps without a plan, while nothing is drafted
_STEPS_BEFORE_OVERLAP = 4  # after an accepted draft, since a broken match often resumes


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


class _Guess(NamedTuple):
    """Proposed tokens, which are compared with the model's whether a step verified them or not."""

    acceptance: Acceptance
    after: int  # the sequence's length
    tokens: list[int]


@dataclass
class _DraftState:
    """What is known of one sequence's drafts."""

    # The proposer's under None, and lookup's for each kind of match.
    acceptance: dict[NgramKind | None, Acceptance]
    guesses: list[_Guess] = field(default_factory=list)
    is_from_lookup: bool = False  # its latest draft
    needs_host: bool = True  # its next token, for a draft or a probe
    since_accepted: int = _STEPS_BEFORE_OVERLAP

    def score(self, tokens: list[int], steps: int) -> bool:
        """Learn from the tokens that have come since the guesses. True if the proposer's began
        right."""
        is_right = False
        self.since_accepted += 1
        for acceptance in self.acceptance.values():
            acceptance.fade(steps)
        for acceptance, after, guessed in self.guesses:
            same = [ours == theirs for ours, theirs in zip(guessed, tokens[after:], strict=False)]
            right = len(list(takewhile(bool, same)))
            acceptance.add(right, min(right + 1, len(same)))
            is_right |= bool(right) and acceptance is self.acceptance[None]
        self.guesses.clear()
        return is_right


@dataclass
class _Totals:
    guessed: int = 0
    accepted: int = 0


class SpeculativeController:
    """Owns every sequence's draft tokens, and adapts the draft length so that it never slows one.

    At each step a sequence takes its draft from n-gram lookup or from the proposer, whichever
    promises more tokens a second. Lookup is free, so its acceptance is always known. A proposer
    that does not pay gets *probes* on a small budget of time: one draft token that no step
    verifies, but that is compared with the token that the model then samples.

    The engine loop calls `propose` after each batch, and passes `drafts` to the scheduler.
    """

    def __init__(
        self,
        proposer: Proposer | None,
        max_tokens: int,
        step_outputs: int,
        stop_ids: Container[int],
    ) -> None:
        """A draft has up to `max_tokens`, and a step up to `step_outputs` rows of logits."""
        self._step_outputs = step_outputs
        self.proposer, self._max_tokens, self._stop_ids = proposer, max_tokens, stop_ids
        self.lookup: Callable[[Sequence], Match | None] | None = look_up
        self.drafts: dict[Sequence, DraftTokens | None] = {}  # None while the proposer works
        self.is_drafting = True  # if not, steps may overlap, since no draft or probe is due
        self._totals, self._lookup_totals = _Totals(), _Totals()
        self._step_cost = CostCurve(slope=0.08)
        self._draft_cost = CostCurve(slope=0.7)  # for one sequence, by the draft's length
        self._overall = {k: Acceptance(k.chance if k else 0.7) for k in (None, *NGRAMS)}
        self._states: dict[Sequence, _DraftState] = {}
        self._probe_credit, self._is_probe_earned = _MAX_PROBE_CREDIT, False
        self._rested = 0  # steps since the last plan
        self._lookup_could_pay, self._has_warned = True, False

    def status(self) -> Json:
        return asdict(self._totals) | {"ngram": asdict(self._lookup_totals)}

    def expect_step_growth(self, growth: Mapping[int, float]) -> None:
        """Take the cost model's word for what more tokens cost, as in `CostCurve.expect`."""
        self._step_cost.expect(growth)

    def record_time(self, batch: Batch, seconds: float) -> None:
        if 0 < self._rested < _MAX_REST - 2:  # the last steps of a rest tell enough
            return
        if batch.token_count == len(batch.sampling):  # it has no prefill
            self._step_cost.add(batch.token_count, seconds)

    def count_draft(self, sequence: Sequence, length: int, is_first: bool) -> None:
        """Count one token of a step that verified a draft, as the reply's usage does."""
        state = self._states[sequence]
        for totals in (self._totals, self._lookup_totals)[: 1 + state.is_from_lookup]:
            totals.guessed += length * is_first
            totals.accepted += not is_first
        if not is_first:
            state.since_accepted = 0

    def remove(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self.drafts.pop(sequence, None)
        if self.proposer:
            self.proposer.remove(sequence)

    async def propose(
        self, updated: list[Sequence], masks: GrammarMasks, run_stage: DraftStage
    ) -> None:
        """Draft for the sequences of one batch together, so that they share the next batch too."""
        if self._may_rest(updated):
            self._rested += 1
            return
        sequences = [s for s in updated if s.status is SequenceStatus.RUNNING and s.is_decoding]
        # A grammar that is at work in a thread cannot be asked about draft tokens.
        if not (ready := [s for s in sequences if masks.is_ready(s) and _room(s)]):
            return
        found, wanted, probed = self._plan(ready, streams=len(sequences))
        idle = [s for s in sequences if s.unscheduled]  # the others have their next step already
        self.drafts |= dict.fromkeys(idle)
        try:
            if wanted or probed:
                found |= await self._run_proposer(wanted, probed, run_stage)
        finally:
            for sequence in idle:
                self.drafts.pop(sequence, None)
        self.is_drafting = any(own.needs_host and s.scheduled for s, own in self._states.items())
        for sequence, tokens in found.items():
            if sequence in self._states:  # it may have ended meanwhile
                going_on = list(takewhile(lambda token: token not in self._stop_ids, tokens))
                allowed = masks.check_draft(sequence, going_on)
                self.drafts[sequence] = DraftTokens(len(sequence.tokens), *allowed)

    def _may_rest(self, sequences: list[Sequence]) -> bool:
        """Whether the last plan, to draft nothing, still stands. A plan at every step would cost
        a small model as much as its probes do, several times over."""
        if self.is_drafting or self._rested >= _MAX_REST:
            return False
        for sequence in sequences:
            if not (state := self._states.get(sequence)) or state.guesses or self._match(sequence):
                return False
        return True

    def _match(self, sequence: Sequence) -> Match | None:
        return self.lookup(sequence) if self.lookup and self._lookup_could_pay else None

    def _plan(
        self, sequences: list[Sequence], streams: int
    ) -> tuple[dict[Sequence, list[int]], dict[Sequence, int], list[Sequence]]:
        """Return the drafts that lookup gives, the lengths that the proposer is to draft, and the
        sequences to probe. Each length is chosen as if every stream of the batch used it."""
        verifying, drafting = self._times(streams)
        self._lookup_could_pay, steps, self._rested = _could_pay(verifying), 1 + self._rested, 0
        self._probe_credit = min(_MAX_PROBE_CREDIT, self._probe_credit + steps * _PROBE_SHARE)
        for overall in self._overall.values():
            overall.fade(steps)
        found, wanted, undrafted = {}, {}, []
        for sequence in sequences:
            state, most = self._state(sequence), _room(sequence)
            # A probe that was right earns the next at once, on credit.
            self._is_probe_earned |= state.score(sequence.tokens, steps) and self._probe_credit > -1
            match, after = self._match(sequence), len(sequence.tokens)
            offers: dict[NgramKind | None, list[float]] = {}
            if self.proposer:
                offers[None] = drafting[: 1 + most]
            if match:
                offers[match.kind] = verifying[: 1 + min(most, len(match.tokens))]
                state.guesses.append(_Guess(state.acceptance[match.kind], after, match.tokens))
            index, length = best_draft(
                [Offer(state.acceptance[kind].chance, own) for kind, own in offers.items()]
            )
            state.needs_host = bool(length) or state.since_accepted < _STEPS_BEFORE_OVERLAP
            if not length:
                undrafted.append(sequence)
            elif sequence.unscheduled:
                state.is_from_lookup = list(offers)[index] is not None
                if match and state.is_from_lookup:
                    found[sequence] = match.tokens[:length]
                else:
                    wanted[sequence] = length
        # Probes cost little in a run that drafts for others.
        if not (wanted or self._is_probe_due(verifying, drafting)):
            return found, wanted, []
        for sequence in undrafted:  # one that is ahead must first let the host catch up
            self._states[sequence].needs_host |= not sequence.unscheduled
        return found, wanted, [sequence for sequence in undrafted if sequence.unscheduled]

    def _state(self, sequence: Sequence) -> _DraftState:
        if sequence not in self._states:
            own = {kind: Acceptance(overall) for kind, overall in self._overall.items()}
            self._states[sequence] = _DraftState(own)
        return self._states[sequence]

    def _times(self, streams: int) -> tuple[list[float], list[float]]:
        """A step's time by the length of its drafts: without the proposer's time, and with.

        The unit is a step of one token. Until steps have been timed, the first guesses stand.
        """
        step, draft = self._step_cost, self._draft_cost
        fitting = min(1 + self._max_tokens, -(-self._step_outputs // streams))
        steps = step.multiples(streams, fitting)
        # More sequences are taken to slow a draft as much as they slow a step.
        first = steps[0] * self._draft_share()
        drafts = [0, *draft.multiples(1, self.proposer.max_tokens if self.proposer else 0)]
        return steps, [own + first * more for own, more in zip(steps, drafts, strict=False)]

    def _draft_share(self) -> float:
        """The time of one draft token, in steps."""
        step, draft = self._step_cost.level, self._draft_cost.level
        return draft / step if step and draft else _UNTIMED_DRAFT

    def _is_probe_due(self, verifying: list[float], drafting: list[float]) -> bool:
        """Whether there is credit for one, and very good drafts would pay. With credit to spare,
        the proposer's measured time does not count, since it may be out of date."""
        if not (self.proposer and (self._is_probe_earned or self._probe_credit >= 0)):
            return False
        return _could_pay(verifying if self._probe_credit >= _MAX_PROBE_CREDIT else drafting)

    async def _run_proposer(
        self, wanted: Mapping[Sequence, int], probed: list[Sequence], run_stage: DraftStage
    ) -> dict[Sequence, list[int]]:
        """Run the proposer once for all drafts and probes, and time it. Returns the drafts."""
        asked, started = {**dict.fromkeys(probed, 1), **wanted}, time.perf_counter()
        proposed = await self._ask(asked, run_stage)
        seconds = time.perf_counter() - started
        found = {s: tokens[: asked[s]] for s, tokens in proposed.items() if tokens}
        if found:
            longest = max(map(len, found.values()))
            self._draft_cost.add(longest, seconds / self._step_cost.growth(len(found)))
        self._is_probe_earned = False
        if not wanted:
            price = self._draft_share() if found else 0
            self._probe_credit -= min(max(price, _MIN_PROBE_PRICE), _MAX_PROBE_CREDIT)
        for sequence, tokens in found.items():
            if state := self._states.get(sequence):
                state.guesses.append(_Guess(state.acceptance[None], len(sequence.tokens), tokens))
        return {sequence: tokens for sequence, tokens in found.items() if sequence in wanted}

    async def _ask(
        self, wanted: Mapping[Sequence, int], run_stage: DraftStage
    ) -> Mapping[Sequence, list[int]]:
        assert self.proposer
        try:
            return await self.proposer.propose(wanted, run_stage)
        except (LayershiftError, MemoryError) as error:
            if not self._has_warned:
                log.warning("The draft failed, so tokens come one at a time: %s", error)
            self._has_warned = True
            return {}


def _room(sequence: Sequence) -> int:
    """The most draft tokens that can still become part of the reply."""
    return max(0, sequence.max_tokens - sequence.generated - 1)


def _could_pay(times: list[float]) -> bool:
    return bool(best_draft([Offer(_VERY_GOOD, times)])[1])
