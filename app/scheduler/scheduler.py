"""Continuous batching: which tokens go into the next step, and which pages they write."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from ..core.request import Token
from ..core.sequence import Sequence
from ..core.state import SLOTS, Capacity
from ..core.step import Copy, Pick, Span, Step
from . import checkpoints, holdings
from .admission import Admission

_SHORTEST_CHUNK = 32  # below this, a chunk of a prompt spends its time reading weights
_LONGEST_GAP = 0.25  # seconds between a stream's tokens that prompts may cause, if chunks allow


@dataclass
class _Draft:
    spans: dict[int, Span] = field(default_factory=dict)  # by sequence
    copies: list[Copy] = field(default_factory=list)
    rewinds: list[Span] = field(default_factory=list)
    undoing: list[Copy] = field(default_factory=list)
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
            if len(draft.spans) < share:
                # Guesses leave room for the streams after them, and for some of a prompt.
                spare = share - len(draft.spans) - 1 + min(limit // 4, 8) * bool(prompts)
                self._extend(draft, sequence, limit, spare)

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
        rewind = None
        if draft.rewinds:
            rewind = Step(tuple(draft.rewinds), tuple(draft.undoing), stage="rewind")
        return Step(tuple(draft.spans.values()), tuple(draft.copies), self._next_step - 1, rewind)

    def plan_guess(
        self, sequence: Sequence, block: list[int], picks: tuple[Pick, ...]
    ) -> Step | None:
        """A step for the last shard alone. It may overtake others, as it writes only a draft's
        rows, and nothing but guesses depends on those."""
        end = sequence.planned + len(block)
        is_ready = sequence.id in self.running and sequence.unplanned == 1
        if not is_ready or sequence.is_borrowing or len(block) > self.capacity.step_outputs:
            return None
        if end > self.capacity.sequence_tokens or not self.admission.has_room(sequence, end):
            return None
        holdings.grow(self.ledger, sequence, end)
        return Step((self._span(sequence, sequence.planned, block, picks),), stage="guess")

    def commit(self, step: Step, tokens: list[Token]) -> Iterator[tuple[Sequence, Token]]:
        """Give each token to its sequence, unless that has left. A row after a guess counts only
        if the guess was the token that the row before it gave."""
        self._ended_step, results = step.number, iter(tokens)
        for span in step.spans:
            own, first_guess = list(islice(results, len(span.picks))), span.end - span.guesses
            for position, token in enumerate(own, span.end - len(own)):
                sequence = self.sequences.get(span.sequence)
                if not sequence or position != sequence.answered:
                    break
                if position >= first_guess:
                    # One that was preempted meanwhile has lost the state of its guesses.
                    is_right = sequence.tokens[position] == span.tokens[position - span.start]
                    if not (is_right and sequence.planned == position):
                        break
                    sequence.planned += 1
                sequence.accept(token.id)
                yield sequence, token

    def abandon(self, step: Step) -> list[Sequence]:
        """Forget what a failed step was to compute. Gives the sequences that needed it."""
        self.cache.forget(since_step=step.number)
        own = {span.sequence for span in step.spans}
        return [s for s in self.sequences.values() if s.id in own or s.borrowed_at >= step.number]

    def restart(self) -> None:
        """As `Admission.restart`. No step may be in flight."""
        self.admission.restart()
        self._ended_step = self._next_step - 1

    def timed(self, step: Step, seconds: float) -> None:
        """Learn how long a chunk may be while others are decoding."""
        if step.token_count >= _SHORTEST_CHUNK:
            self._brief_chunk = max(_SHORTEST_CHUNK, int(step.token_count * _LONGEST_GAP / seconds))

    def _extend(self, draft: _Draft, sequence: Sequence, limit: int, spare: int = 0) -> None:
        """Add as much of a sequence as keeps the step within `limit` tokens, and its logits."""
        start, outputs = sequence.planned, self.capacity.step_outputs - draft.outputs
        unscored = max(0, sequence.answered - start)
        end = start + min(sequence.unplanned, limit - draft.tokens, unscored + outputs)
        if end <= start or sequence.id not in self.running or sequence.is_held_up:
            return
        due = [] if self._can_rewind else checkpoints.due(sequence, start, end)
        room = min(limit - draft.tokens, outputs) - spare - 1 if sequence.is_decoding else 0
        # A guess must not carry it past a position that wants a checkpoint.
        guesses = sequence.guesses[: max(0, min(room, -end % checkpoints.INTERVAL))]
        if SLOTS in self.ledger:  # a slot can be kept only between two steps
            end = min([end, *(position for position in due if position > start)])
            due = [start] if start in due else []
            if not self.admission.make_room_to_checkpoint(sequence, len(due) + bool(guesses)):
                return
        if not self.admission.make_room(sequence, end, draft.spans):
            return
        if not self.admission.has_room(sequence, end + len(guesses)):
            guesses = []

        if undone := holdings.settle_undo(self.ledger, sequence):
            copy, back = undone
            draft.undoing.append(copy)
            draft.rewinds.append(self._span(sequence, back, sequence.tokens[back:start]))
        draft.copies += holdings.grow(self.ledger, sequence, end + len(guesses))
        for position in due:
            draft.copies += holdings.checkpoint(self.ledger, sequence, position)
        if guesses and SLOTS in self.ledger:
            if self.ledger[SLOTS].free:
                draft.copies += holdings.prepare_undo(self.ledger, sequence, end + len(guesses))
            else:
                guesses = []
        scored = range(max(start, sequence.answered), end + len(guesses))
        tokens, picks = sequence.tokens[start:end] + guesses, tuple(map(sequence.pick, scored))
        draft.spans[sequence.id] = self._span(sequence, start, tokens, picks, len(guesses))
        draft.tokens += len(tokens)
        draft.outputs += len(picks)
        sequence.planned, sequence.last_step, sequence.guesses = end, self._next_step, []

    def _span(
        self,
        sequence: Sequence,
        start: int,
        tokens: list[int],
        picks: tuple[Pick, ...] = (),
        guesses: int = 0,
    ) -> Span:
        tables = tuple(array("i", sequence.tables[pool]) for pool in self.capacity.pools)
        (slot,) = sequence.tables.get(SLOTS, [0])
        return Span(sequence.id, slot, start, tokens, tables, picks, guesses)
