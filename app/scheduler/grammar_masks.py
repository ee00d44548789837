"""Constrained decoding: the mask of tokens that each sequence's grammar allows next."""

from __future__ import annotations

import asyncio
import os
import time
from dataclasses import dataclass

from ..core.concurrency import ThreadPool
from ..core.errors import LayershiftError
from ..core.request import Matcher
from ..core.sequence import Sequence

_QUICK_SECONDS = 0.001
_THREADS = ThreadPool("grammar masks", (os.cpu_count() or 1) + 4)  # never behind a new request


@dataclass
class _GrammarState:
    matcher: Matcher
    is_quick: bool = False  # its last mask was, so the next is computed on the event loop
    pending: asyncio.Future[bytes] | None = None


class GrammarMasks:
    """Owns the grammar state of every constrained sequence.

    A sequence is not scheduled until it has its mask. Waiting for a thread would make it miss a
    batch, so only a grammar that was slow last time is sent to one.
    """

    def __init__(self) -> None:
        self.current: dict[Sequence, bytes | None] = {}  # None while a thread computes it
        self._states: dict[Sequence, _GrammarState] = {}

    def update(self, sequence: Sequence) -> asyncio.Future[bytes] | None:
        """Compute the mask of a new sequence, or of one that has new tokens.

        Returns a future if that goes on in a thread. A grammar's dead end raises `RequestError`.
        """
        assert sequence.request.grammar
        if not (state := self._states.get(sequence)):
            state = self._states[sequence] = _GrammarState(sequence.request.grammar.start())
        if state.is_quick:
            self.current[sequence] = _compute(state, sequence)
            return None

        def store(done: asyncio.Future[bytes]) -> None:
            if not (done.cancelled() or done.exception()) and sequence in self._states:
                self.current[sequence] = done.result()

        self.current[sequence] = None
        state.pending = _THREADS.run(_compute, state, sequence)
        state.pending.add_done_callback(store)
        return state.pending

    def is_ready(self, sequence: Sequence) -> bool:
        return self.current.get(sequence, b"") is not None

    def check_draft(self, sequence: Sequence, tokens: list[int]) -> tuple[list[int], list[bytes]]:
        """Cut draft tokens where the grammar forbids one. Returns them, and the mask after each."""
        if not (state := self._states.get(sequence)):
            return tokens, []
        mask, masks = self.current[sequence], list[bytes]()
        for token in tokens:
            if not (state.is_quick and mask and _allows(mask, token)):
                break
            try:
                masks.append(
                    mask := state.matcher.allowed(sequence.generated + len(masks), [token])
                )
            except LayershiftError:  # a dead end, which the model may not take
                state.is_quick = False  # the matcher must now replay the whole reply
                break
        return tokens[: len(masks)], masks

    def remove(self, sequence: Sequence) -> None:
        self.current.pop(sequence, None)
        if (state := self._states.pop(sequence, None)) and state.pending:
            state.pending.cancel()


def _compute(state: _GrammarState, sequence: Sequence) -> bytes:
    started, newest = time.thread_time(), sequence.tokens[-1:] if sequence.generated else []
    mask = state.matcher.allowed(sequence.generated - len(newest), newest)
    state.is_quick = time.thread_time() - started < _QUICK_SECONDS
    return mask


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
