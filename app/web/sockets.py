"""A WebSocket of JSON frames, with tasks that end when it does."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from ..core.errors import RequestError
from .wire import MAX_BODY, encode

CLOSE_SECONDS = 1.0


class Socket:
    def __init__(self) -> None:
        # Frames are a few bytes each: compressing them would cost more than it saves.
        self.response = web.WebSocketResponse(max_msg_size=MAX_BODY, compress=False)
        self.tasks: set[asyncio.Task[None]] = set()

    async def frames(self) -> AsyncIterator[str | bytes]:
        async for frame in self.response:
            if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                yield frame.data

    async def send(self, value: object) -> None:
        with suppress(ConnectionError):  # the client has left, and `frames` is about to end
            await self.response.send_frame(encode(value), WSMsgType.TEXT)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


SOCKETS = web.AppKey("sockets", set[Socket])


@asynccontextmanager
async def accept(request: web.Request) -> AsyncIterator[Socket]:
    socket = Socket()
    if not socket.response.can_prepare(request):
        raise RequestError(f"{request.path} is a WebSocket. Connect with a WebSocket client.")
    await socket.response.prepare(request)
    request.app[SOCKETS].add(socket)
    try:
        yield socket
    finally:
        request.app[SOCKETS].discard(socket)
        for task in socket.tasks:
            task.cancel()
        await asyncio.gather(*socket.tasks, return_exceptions=True)


async def close_all(app: web.Application) -> None:
    """Say goodbye, without waiting long for clients that have stopped reading."""
    goodbyes = [socket.response.close(code=WSCloseCode.GOING_AWAY) for socket in app[SOCKETS]]
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*goodbyes), CLOSE_SECONDS)
