"""Working out what a grammar allows next, without holding up other streams."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ..core.sequence import Sequence

_QUICK_SECONDS = 0.001
_THREADS = ThreadPoolExecutor(thread_name_prefix="masks")  # never behind a new request's work


class Masks:
    """A sequence takes no step until it has its mask. One that waits for a thread misses a step
    of the others, so a grammar that has been quick is asked on the spot."""

    def __init__(
        self, ready: Callable[[], None], fail: Callable[[Sequence, Exception], None]
    ) -> None:
        self._ready, self._fail = ready, fail
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def update(self, sequence: Sequence) -> None:
        """Call it when a sequence arrives, and after each token."""
        if not sequence.has_quick_grammar:
            self._tasks[sequence.id] = asyncio.create_task(self._in_thread(sequence))
            return
        try:
            sequence.allowed = self._compute(sequence)
        except Exception as error:
            self._fail(sequence, error)

    def forget(self, sequence: Sequence) -> None:
        if task := self._tasks.pop(sequence.id, None):
            task.cancel()

    async def _in_thread(self, sequence: Sequence) -> None:
        try:
            sequence.allowed = await asyncio.wrap_future(_THREADS.submit(self._compute, sequence))
        except Exception as error:
            self._fail(sequence, error)
        self._ready()

    def _compute(self, sequence: Sequence) -> bytes:
        assert sequence.matcher
        started, newest = time.thread_time(), sequence.tokens[-1:] if sequence.generated else []
        allowed = sequence.matcher.allowed(sequence.generated - len(newest), newest)
        sequence.has_quick_grammar = time.thread_time() - started < _QUICK_SECONDS
        return allowed
