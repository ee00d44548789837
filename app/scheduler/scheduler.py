"""Continuous batching: which tokens go into the next step, and which pages they write.

Every shard runs steps in the order in which they were planned. So a page or slot can be handed
out again at once, even while a step in flight still uses it: the new owner's steps come later.
"""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Iterator

from ..core.request import Token
from ..core.sequence import Sequence
from ..core.state import NO_PAGE, Capacity
from ..core.step import Span, Step
from .pages import Pages

_SHORTEST_CHUNK = 32  # below this, a chunk of a prompt spends its time reading weights
_LONGEST_GAP = 0.25  # seconds between a stream's tokens that prompts may cause, if chunks allow


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pages = [Pages(count) for count in capacity.pages]
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: deque[Sequence] = deque()
        self._free_slots = list(reversed(range(capacity.sequences)))
        self._brief_chunk = _SHORTEST_CHUNK
        self._clock = itertools.count()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.id in self.running:
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self, depth: int = 1) -> Step | None:
        """The next step, sized so that `depth` of them share the work. None if nothing is ready."""
        self._admit()
        spans: list[Span] = []
        limit = self.capacity.step_tokens
        running = sorted(self.running.values(), key=lambda s: s.last_step)  # they take turns

        # Decoding comes first, so that no prompt holds it up.
        share = -(-sum(sequence.is_decoding for sequence in running) // depth)
        ready = [sequence for sequence in running if sequence.unplanned == 1]
        prompts = [sequence for sequence in running if sequence.unplanned > 1]
        for sequence in ready:
            self._extend(spans, sequence, min(max(1, share), limit))

        chunk = self._brief_chunk if share else limit
        if depth > 1:  # short chunks fill a pipeline sooner, and drain it sooner
            backlog = sum(sequence.unplanned for sequence in prompts)
            chunk = min(chunk, max(_SHORTEST_CHUNK, backlog // (8 * depth)))
        limit = min(limit, len(spans) + chunk)
        for sequence in prompts:
            self._extend(spans, sequence, limit)

        for span in spans:
            self._release_behind_windows(self.running[span.sequence])
        return Step(tuple(spans)) if spans else None

    def commit(self, step: Step, tokens: list[Token]) -> Iterator[tuple[Sequence, Token]]:
        """Give each token to its sequence, unless that has left, or has been answered already."""
        results = iter(tokens)
        for span in step.spans:
            for position in range(span.end - len(span.picks), span.end):
                token, sequence = next(results), self.running.get(span.sequence)
                if sequence and position == sequence.answered:
                    sequence.accept(token.id)
                    yield sequence, token

    def timed(self, step: Step, seconds: float) -> None:
        """Learn how long a chunk may be while others are decoding."""
        if step.token_count >= _SHORTEST_CHUNK:
            self._brief_chunk = max(_SHORTEST_CHUNK, int(step.token_count * _LONGEST_GAP / seconds))

    def _extend(self, spans: list[Span], sequence: Sequence, limit: int) -> None:
        """Add as much of a sequence as keeps the step within `limit` tokens, and its logits."""
        outputs = self.capacity.step_outputs - sum(len(span.picks) for span in spans)
        count = min(
            sequence.unplanned,
            limit - sum(len(span.tokens) for span in spans),
            max(0, sequence.answered - sequence.planned) + outputs,
        )
        if count > 0 and sequence.id in self.running and self._make_room(sequence, count, spans):
            spans.append(self._span(sequence, count))

    def _admit(self) -> None:
        """In order of arrival, and only with pages for the whole prompt and some to spare."""
        while self.waiting and self._free_slots:
            sequence, pools = self.waiting[0], self.capacity.pools
            needs = [0 if pool.window else pool.pages(sequence.unplanned) for pool in pools]
            spare = len(self.running)
            if any(
                n and n + spare > pages.free for n, pages in zip(needs, self.pages, strict=True)
            ):
                return
            sequence.slot = self._free_slots.pop()
            sequence.tables = tuple(
                array("i", p.take(n)) for p, n in zip(self.pages, needs, strict=True)
            )
            self.running[sequence.id] = self.waiting.popleft()

    def _make_room(self, sequence: Sequence, count: int, spans: list[Span]) -> bool:
        """Take pages, from younger sequences if need be. The oldest therefore always gets on."""
        for pool, pages, table in zip(
            self.capacity.pools, self.pages, sequence.tables, strict=True
        ):
            missing = pool.pages(sequence.planned + count) - len(table)
            while missing > pages.free:
                youngest = next(reversed(self.running.values()))
                if youngest is sequence:
                    return False
                spans[:] = [span for span in spans if span.sequence != youngest.id]
                self._evict(youngest)
                self.waiting.appendleft(youngest)  # it will compute its tokens again
            if missing > 0:
                table.extend(pages.take(missing))
        return True

    def _span(self, sequence: Sequence, count: int) -> Span:
        assert sequence.slot is not None
        start, end = sequence.planned, sequence.planned + count
        sequence.planned, sequence.last_step = end, next(self._clock)
        picks = tuple(map(sequence.pick, range(max(start, sequence.answered), end)))
        tables = tuple(table[:] for table in sequence.tables)
        return Span(sequence.id, sequence.slot, start, sequence.tokens[start:end], tables, picks)

    def _release_behind_windows(self, sequence: Sequence) -> None:
        for pool, pages, table in zip(
            self.capacity.pools, self.pages, sequence.tables, strict=True
        ):
            index = pool.first_page(sequence.planned) - 1
            while index >= 0 and table[index] != NO_PAGE:
                pages.give_back([table[index]])
                table[index] = NO_PAGE
                index -= 1

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        for pages, table in zip(self.pages, sequence.tables, strict=True):
            pages.give_back(table)
        self._free_slots.append(sequence.slot)
        del self.running[sequence.id]
        sequence.slot, sequence.tables, sequence.planned = None, (), 0
