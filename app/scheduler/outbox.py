"""The outbox: chunks on their way from the engine loop to their readers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from itertools import islice

from ..core.errors import LayershiftError
from ..core.request import Chunk
from ..core.sequence import Sequence

# Takes each chunk of a reply, or the error that ends it. It is called on the event loop.
Sink = Callable[[Chunk | LayershiftError], None]

_Chunks = list[Chunk | LayershiftError]

# Waking a reader and writing to its socket costs several times what scheduling a token does.
_WAKES_PER_SECOND = 1000
_MAX_WAKES = 128  # that may be saved up, so that slow steps serve every reader at once


class Outbox:
    """Holds each reply's chunks until `send`, which never calls a sink itself.

    A GPU with many streams makes tokens faster than the event loop can wake a reader for each and
    still enqueue the next step in time. With pacing, readers then take turns, and each gets a few
    tokens at once. The start and the end of a reply never wait.
    """

    def __init__(self) -> None:
        self._unsent: dict[Sequence, tuple[Sink, _Chunks]] = {}  # oldest first
        self._urgent: dict[Sequence, None] = {}
        self._wakes, self._counted_at = float(_MAX_WAKES), time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def add(
        self,
        sequence: Sequence,
        sink: Sink,
        chunks: Iterable[Chunk | LayershiftError],
        may_wait: bool = False,
    ) -> None:
        self._unsent.setdefault(sequence, (sink, []))[1].extend(chunks)
        if not may_wait:
            self._urgent[sequence] = None

    def send(self) -> None:
        """Send what may not wait, and as much of the rest as the pace allows."""
        urgent, self._urgent = self._urgent, {}
        self._deliver(urgent)
        if not self._unsent:
            return
        now = time.monotonic()
        self._wakes = min(_MAX_WAKES, self._wakes + (now - self._counted_at) * _WAKES_PER_SECOND)
        due = list(islice(self._unsent, int(self._wakes)))
        self._wakes, self._counted_at = self._wakes - len(due), now
        self._deliver(due)
        if self._unsent and not self._timer:  # the next step may be a long one
            delay = min(len(self._unsent), _MAX_WAKES) / _WAKES_PER_SECOND
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.send()

    def _deliver(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            asyncio.get_running_loop().call_soon(_feed, *self._unsent.pop(sequence))


def _feed(sink: Sink, chunks: _Chunks) -> None:
    for chunk in chunks:
        sink(chunk)
