"""The one way from requests to chunks, which every route and the chat socket take."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Self

from ..core.request import Chunk, Request
from ..engine import Engine


def join(chunks: Sequence[Chunk]) -> Chunk:
    """Consecutive chunks of a reply, as one."""
    last = chunks[-1]
    if len(chunks) == 1:
        return last
    text = "".join(chunk.text for chunk in chunks)
    tokens = tuple(token for chunk in chunks for token in chunk.tokens)
    return Chunk(text, tokens, last.finish_reason, last.usage)


class Generation:
    """Requests that run side by side. Leaving `async with`, for any reason, frees their pages.

    Entering checks every request, so a route can still refuse before its first byte. Iterating
    gives what has arrived since the last look, as one chunk per request's index: a reader that
    lags gets fewer and larger pieces.
    """

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine, self._requests = engine, requests
        self._unfinished = len(requests)
        self._unread: dict[int, list[Chunk]] = {}
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        replies: list[AsyncGenerator[Chunk, None]] = []
        for request in self._requests:
            if replies:
                await asyncio.sleep(0)  # checking a thousand long prompts in one go would stall
            replies.append(self._engine.generate(request))
        self._tasks = [
            asyncio.create_task(self._collect(index, reply)) for index, reply in enumerate(replies)
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[int, Chunk]:
        while not self._unread:
            if self._failure:
                raise self._failure
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        unread, self._unread = self._unread, {}
        return {index: join(chunks) for index, chunks in unread.items()}

    async def whole(self) -> list[Chunk]:
        """Each request's whole reply."""
        pieces: list[list[Chunk]] = [[] for _ in self._requests]
        async for arrived in self:
            for index, chunk in arrived.items():
                pieces[index].append(chunk)
        return [join(chunks) for chunks in pieces]

    async def _collect(self, index: int, reply: AsyncGenerator[Chunk, None]) -> None:
        try:
            async with aclosing(reply):
                async for chunk in reply:
                    self._unread.setdefault(index, []).append(chunk)
                    self._changed.set()
        except Exception as failure:
            self._failure = failure
        finally:
            self._unfinished -= 1
            self._changed.set()
