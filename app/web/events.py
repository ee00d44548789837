"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from aiohttp import web

from ..core.request import Chunk
from .errors import describe
from .generation import Generation
from .wire import Json, encode

SILENT_SECONDS = 15.0  # clients and proxies give up on a stream that is silent for a few minutes
HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}


def event(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: Json) -> bytes:
    return b"event: %b\n%b" % (value["type"].encode(), event(value))


async def next_or_nothing(generation: Generation) -> dict[int, Chunk] | None:
    """What arrives next; nothing, when a sign of life is due; None at the end."""
    try:
        async with asyncio.timeout(SILENT_SECONDS) as silence:
            return await anext(generation, None)
    except TimeoutError:
        if silence.expired():
            return {}
        raise


async def stream(
    request: web.Request, events: AsyncGenerator[bytes, None], failed: Callable[[Json], bytes]
) -> web.StreamResponse:
    """Send `events` until they end or the client leaves."""
    response = web.StreamResponse(headers=HEADERS)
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
