"""Keeps all other CUDA work out of the process while a graph is captured."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary


class Gate:
    """Steps and chores pass together. A capture passes alone."""

    def __init__(self) -> None:
        self._inside = self._chores = 0
        self._captured: asyncio.Event | None = None  # from when a capture starts waiting
        self._emptied: asyncio.Event | None = None

    @property
    def admits_capture(self) -> bool:
        """A chore may compile for a minute, and steps would queue behind a capture that waited."""
        return not (self._chores or self._captured)

    @asynccontextmanager
    async def shared(self, chore: bool = False) -> AsyncIterator[None]:
        while self._captured:
            await self._captured.wait()
        self._inside, self._chores = self._inside + 1, self._chores + chore
        try:
            yield
        finally:
            self._inside, self._chores = self._inside - 1, self._chores - chore
            if self._emptied and not self._inside:
                self._emptied.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        assert self.admits_capture
        self._captured, self._emptied = asyncio.Event(), asyncio.Event()
        try:
            if self._inside:
                await self._emptied.wait()
            yield
        finally:
            self._captured.set()
            self._captured = self._emptied = None


_gates: WeakKeyDictionary[asyncio.AbstractEventLoop, Gate] = WeakKeyDictionary()


def gate() -> Gate:
    """The one that all lanes on this loop share, those of another engine too."""
    return _gates.setdefault(asyncio.get_running_loop(), Gate())
