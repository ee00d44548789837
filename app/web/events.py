"""Server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from .errors import describe
from .wire import encode

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}


def event(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


async def stream(request: web.Request, events: AsyncGenerator[bytes, None]) -> web.StreamResponse:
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
            await response.write(event({"error": describe(failure)}))
    return response
