"""The one way from requests to chunks, which every route and the chat socket take."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import Self

from ..core.errors import RequestError
from ..core.request import Chunk, Request
from ..core.tasks import Tasks
from ..engine import Engine
from .tally import Tally
from .traffic import VISIT

MAX_UNSENT = 2_000_000  # tokens and their alternatives, which take about 100 bytes each


class Generation:
    """Requests that run side by side. Leaving `async with`, for any reason, frees their pages.

    Entering checks every request, so a route can still refuse before its first byte. Iterating
    gives what has arrived since the last look, as one chunk per request's index: a reader that
    lags gets fewer and larger pieces.

    The engine gets no more of them than it runs at once, since each holds a copy of its prompt.
    """

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine, self._requests = engine, requests
        self._unfinished = len(requests)
        self._unread: dict[int, list[Chunk]] = {}
        self._unsent = 0
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._visit = VISIT.get()
        self._visit.occupy(len(self._requests))
        for index, request in enumerate(self._requests):
            if not request.choice:  # a prompt's other choices differ only in their seed
                if index:
                    await asyncio.sleep(0)  # checking a thousand long prompts in one go would stall
                self._engine.check(request)
        self._tasks = Tasks()
        self._tasks.spawn(self._submit_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[int, Chunk]:
        while not self._unread:
            if not await self._next_change():
                raise StopAsyncIteration
        unread, self._unread, self._unsent = self._unread, {}, 0
        return {index: Chunk.join(chunks) for index, chunks in unread.items()}

    async def whole(self) -> list[Chunk]:
        """Each request's whole reply."""
        while await self._next_change():
            pass
        return [Chunk.join(self._unread[index]) for index in range(len(self._requests))]

    async def _next_change(self) -> bool:
        """False once every reply has ended."""
        if self._failure:
            raise self._failure
        if not self._unfinished:
            return False
        self._changed.clear()
        await self._changed.wait()
        return True

    async def _submit_all(self) -> None:
        room = asyncio.Semaphore(self._engine.settings.parallel)
        for index in range(len(self._requests)):
            await room.acquire()
            self._tasks.spawn(self._collect(index)).add_done_callback(lambda _: room.release())
            await asyncio.sleep(0)

    async def _collect(self, index: int) -> None:
        request = self._requests[index]
        tally = Tally(self._visit, request)
        try:
            async with aclosing(self._engine.generate(request)) as reply:
                async for chunk in reply:
                    tally.count(chunk)
                    self._unsent += len(chunk.tokens) * (1 + (request.logprobs or 0))
                    if self._unsent > MAX_UNSENT:
                        raise RequestError(
                            f"Over {MAX_UNSENT:,} tokens and logprobs are waiting to be sent. "
                            "Ask for fewer, or stream the reply and keep reading."
                        )
                    self._unread.setdefault(index, []).append(chunk)
                    self._changed.set()
        except Exception as failure:
            self._failure = failure
        finally:
            self._unfinished -= 1
            if self._unfinished:  # the last place is kept until the reply has been sent
                self._visit.occupy(self._unfinished)
            self._changed.set()
