"""A WebSocket of JSON frames, with tasks that end when it does."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from ..core.errors import RequestError
from .access import SOCKET_RIGHTS
from .errors import describe
from .keys import CALLER, Caller, Rights, sent_keys
from .traffic import VISIT, route_of
from .wire import MAX_BODY, decode_fields, encode

CLOSE_SECONDS = 1.0
AUTH_SECONDS = 10.0
MAX_AUTH_FRAME = 8192
IN_A_FRAME = 'Send it in a header, or in a frame: {"type": "auth", "key": KEY}.'


class Socket:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        # Frames are a few bytes each: compressing them would cost more than it saves.
        self.response = web.WebSocketResponse(
            max_msg_size=MAX_BODY, compress=False, decode_text=False, timeout=CLOSE_SECONDS
        )
        self.tasks: set[asyncio.Task[None]] = set()

    async def frames(self) -> AsyncIterator[bytes]:
        async for frame in self.response:
            if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                yield frame.data

    async def send(self, value: object) -> None:
        with suppress(ConnectionError):  # the client has left, and `frames` is about to end
            await self.response.send_frame(encode(value), WSMsgType.TEXT)

    async def refuse(self, failure: Exception, **about: str) -> None:
        error = describe(failure)
        frame = {"type": "error", "message": error["message"], "code": error["code"]}
        await self.send(frame | about)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


SOCKETS = web.AppKey("sockets", set[Socket])


async def accept(
    request: web.Request, work: Callable[[Socket], Awaitable[None]]
) -> web.StreamResponse:
    """Open the socket, and do `work` on it if the client shows the key that it needs."""
    socket, visit = Socket(CALLER.get()), VISIT.get()
    if not socket.response.can_prepare(request):
        raise RequestError(f"{request.path} is a WebSocket. Connect with a WebSocket client.")
    await socket.response.prepare(request)
    visit.traffic.excuse(visit)  # each message is a visit of its own
    request.app[SOCKETS].add(socket)
    try:
        if await _is_let_in(socket, request):
            visit.end(socket.response.status)
            await work(socket)
    finally:
        request.app[SOCKETS].discard(socket)
        for task in socket.tasks:
            task.cancel()
        await asyncio.gather(*socket.tasks, return_exceptions=True)
    return socket.response


async def _is_let_in(socket: Socket, request: web.Request) -> bool:
    needed = SOCKET_RIGHTS.get(route_of(request), Rights.NONE)  # any other has passed the guard
    try:
        if not (socket.caller.may(needed) or sent_keys(request)):
            socket.caller.present(await _first_key(socket))
        socket.caller.require(needed, IN_A_FRAME)
    except web.HTTPError as refusal:
        await socket.refuse(refusal)
        await socket.response.close(code=WSCloseCode.POLICY_VIOLATION)
        return False
    return True


async def _first_key(socket: Socket) -> object:
    with suppress(TimeoutError, RequestError):
        async with asyncio.timeout(AUTH_SECONDS):
            frame = await anext(socket.frames(), b"")
        fields = await decode_fields(frame[:MAX_AUTH_FRAME])
        if fields.get("type") == "auth":
            return fields.get("key")
    return None


async def close_all(app: web.Application) -> None:
    """Say goodbye, without waiting long for clients that have stopped reading."""
    goodbyes = [socket.response.close(code=WSCloseCode.GOING_AWAY) for socket in app[SOCKETS]]
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*goodbyes), CLOSE_SECONDS)
