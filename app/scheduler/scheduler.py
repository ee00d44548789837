"""Continuous batching: which tokens go into the next step, and which pages they write."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..core.request import Token
from ..core.sequence import Sequence
from ..core.state import SLOTS, Capacity
from ..core.step import Copy, Span, Step
from . import checkpoints, holdings
from .admission import Admission

_SHORTEST_CHUNK = 32  # below this, a chunk of a prompt spends its time reading weights
_LONGEST_GAP = 0.25  # seconds between a stream's tokens that prompts may cause, if chunks allow


@dataclass
class _Draft:
    spans: dict[int, Span] = field(default_factory=dict)  # by sequence
    copies: list[Copy] = field(default_factory=list)
    tokens: int = 0
    outputs: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.admission = Admission(capacity)
        self.ledger, self.cache = self.admission.ledger, self.admission.cache
        self.running, self.waiting = self.admission.running, self.admission.waiting
        self.sequences: dict[int, Sequence] = {}  # running or waiting
        self.on_admitted: Callable[[Sequence], None] = lambda sequence: None
        self._brief_chunk = _SHORTEST_CHUNK
        self._next_step, self._ended_step = 0, -1
        self._can_rewind = all(pool.keeps_all for pool in self.ledger)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, is_sound: bool = True) -> None:
        """What it has computed stays for others, if it is sound."""
        del self.sequences[sequence.id]
        self.admission.remove(sequence, is_sound)

    def plan(self, depth: int = 1) -> Step | None:
        """The next step, sized so that `depth` of them share the work. None if nothing is ready."""
        for sequence in self.admission.admit(self._ended_step):
            self.on_admitted(sequence)
        draft, limit = _Draft(), self.capacity.step_tokens
        running = [s for s in self.running.values() if s not in self.admission.restoring]
        running.sort(key=lambda sequence: sequence.last_step)  # they take turns

        # Decoding comes first, so that no prompt holds it up.
        share = -(-sum(sequence.is_decoding for sequence in running) // depth)
        prompts = [sequence for sequence in running if not sequence.is_decoding]
        for sequence in [sequence for sequence in running if sequence.is_decoding]:
            self._extend(draft, sequence, min(share, limit))

        chunk = self._brief_chunk if share else limit
        if depth > 1:  # short chunks fill a pipeline sooner, and drain it sooner
            backlog = sum(sequence.unplanned for sequence in prompts)
            chunk = min(chunk, max(_SHORTEST_CHUNK, backlog // (8 * depth)))
        limit = min(limit, draft.tokens + chunk)
        for sequence in prompts:
            self._extend(draft, sequence, limit)

        self.admission.start_restores(draft.spans)
        for id in draft.spans:
            holdings.release_behind_windows(self.ledger, self.running[id])
        self.admission.look_ahead()
        if not draft.spans:
            return None
        self._next_step += 1
        return Step(tuple(draft.spans.values()), tuple(draft.copies), self._next_step - 1)

    def commit(self, step: Step, tokens: list[Token]) -> Iterator[tuple[Sequence, Token]]:
        """Give each token to its sequence, unless that has left."""
        self._ended_step, results = step.number, iter(tokens)
        for span in step.spans:
            for position in range(span.end - len(span.picks), span.end):
                token, sequence = next(results), self.sequences.get(span.sequence)
                if sequence and position == sequence.answered:
                    sequence.accept(token.id)
                    yield sequence, token

    def abandon(self, step: Step) -> list[Sequence]:
        """Forget what a failed step was to compute. Gives the sequences that needed it."""
        self._ended_step = max(self._ended_step, step.number)
        self.cache.forget(since_step=step.number)
        own = {span.sequence for span in step.spans}
        return [s for s in self.sequences.values() if s.id in own or s.borrowed_at >= step.number]

    def timed(self, step: Step, seconds: float) -> None:
        """Learn how long a chunk may be while others are decoding."""
        if step.token_count >= _SHORTEST_CHUNK:
            self._brief_chunk = max(_SHORTEST_CHUNK, int(step.token_count * _LONGEST_GAP / seconds))

    def _extend(self, draft: _Draft, sequence: Sequence, limit: int) -> None:
        """Add as much of a sequence as keeps the step within `limit` tokens, and its logits."""
        start, outputs = sequence.planned, self.capacity.step_outputs - draft.outputs
        unscored = max(0, sequence.answered - start)
        end = start + min(sequence.unplanned, limit - draft.tokens, unscored + outputs)
        if end <= start or sequence.id not in self.running or sequence.awaits_mask:
            return
        due = [] if self._can_rewind else checkpoints.due(sequence, start, end)
        if SLOTS in self.ledger:  # a slot can be kept only between two steps
            end = min([end, *(position for position in due if position > start)])
            due = [start] if start in due else []
            if due and not self.admission.make_room_to_checkpoint(sequence):
                return
        if not self.admission.make_room(sequence, end, draft.spans):
            return
        draft.copies += holdings.grow(self.ledger, sequence, end)
        for position in due:
            draft.copies += holdings.checkpoint(self.ledger, sequence, position)
        draft.spans[sequence.id] = span = self._span(sequence, end)
        draft.tokens += len(span.tokens)
        draft.outputs += len(span.picks)

    def _span(self, sequence: Sequence, end: int) -> Span:
        start, sequence.planned, sequence.last_step = sequence.planned, end, self._next_step
        picks = tuple(map(sequence.pick, range(max(start, sequence.answered), end)))
        tables = tuple(array("i", sequence.tables[pool]) for pool in self.capacity.pools)
        (slot,) = sequence.tables.get(SLOTS, [0])
        return Span(sequence.id, slot, start, sequence.tokens[start:end], tables, picks)
