"""Server-sent events.

A WebSocket of JSON frames, with tasks that end when it does.

Dropping clients that have stopped reading, whatever was being sent to them.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress

from aiohttp import WSCloseCode, WSMsgType, web

from ..core.concurrency import Tasks
from ..core.errors import RequestError
from ..core.request import Json
from .auth import CALLER, SOCKET_RIGHTS, Caller, Rights, sent_keys
from .http import MAX_BODY, decode_fields, describe, encode
from .limits import ACTIVE_REQUEST, route_of

CLOSE_SECONDS = 1.0
AUTH_SECONDS = 10.0
MAX_AUTH_FRAME = 8192
IN_A_FRAME = 'Send it in a header, or in a frame: {"type": "auth", "key": KEY}.'
WRITE_TIMEOUT_SECONDS = 60.0
_LOOKS = 12


SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}


def event(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: Json) -> bytes:
    return b"event: %b\n%b" % (value["type"].encode(), event(value))


async def send_events(
    request: web.Request, events: AsyncGenerator[bytes, None], failed: Callable[[Json], bytes]
) -> web.StreamResponse:
    """Send `events` until they end or the client leaves."""
    response = web.StreamResponse(headers=SSE_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async with aclosing(events):
                async for data in events:
                    await response.write(data)
        except ConnectionError:
            raise
        except Exception as failure:  # the status has been sent, so the error becomes an event
            await response.write(failed(describe(failure)))
    return response


class Socket:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        # Frames are a few bytes each: compressing them would cost more than it saves.
        self.response = web.WebSocketResponse(
            max_msg_size=MAX_BODY, compress=False, decode_text=False, timeout=CLOSE_SECONDS
        )
        self.tasks = Tasks()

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


SOCKETS = web.AppKey("sockets", set[Socket])


async def accept(
    request: web.Request, work: Callable[[Socket], Awaitable[None]]
) -> web.StreamResponse:
    """Open the socket, and do `work` on it if the client shows the key that it needs."""
    socket, active = Socket(CALLER.get()), ACTIVE_REQUEST.get()
    if not socket.response.can_prepare(request):
        raise RequestError(f"{request.path} is a WebSocket. Connect with a WebSocket client.")
    await socket.response.prepare(request)
    active.limiter.excuse(active)  # each message is a visit of its own
    request.app[SOCKETS].add(socket)
    try:
        if await _is_let_in(socket, request):
            active.end(socket.response.status)
            await work(socket)
    finally:
        request.app[SOCKETS].discard(socket)
        await socket.tasks.close()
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


async def enforce_write_timeout(server: web.Server) -> None:
    """Runs until cancelled. A writer waits once its buffer is full, so the size then stands."""
    stuck: dict[asyncio.Transport, tuple[int, int]] = {}  # unsent bytes, and for how many looks
    while True:
        await asyncio.sleep(WRITE_TIMEOUT_SECONDS / _LOOKS)
        # A connection that is closing has left the server's list, but still waits to send.
        before, stuck = stuck, {}
        for transport in {*before, *(each.transport for each in server.connections)}:
            if transport and (unsent := transport.get_write_buffer_size()):
                earlier, looks = before.get(transport, (0, 0))
                looks = looks + 1 if unsent == earlier else 0
                if looks < _LOOKS:
                    stuck[transport] = unsent, looks
                else:
                    transport.abort()
