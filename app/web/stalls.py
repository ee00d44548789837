"""Dropping clients that have stopped reading, whatever was being sent to them."""

import asyncio

from aiohttp import web

STALL_SECONDS = 60.0
_LOOKS = 12


async def drop_stalled(server: web.Server) -> None:
    """Runs until cancelled. A writer waits once its buffer is full, so the size then stands."""
    stuck: dict[asyncio.Transport, tuple[int, int]] = {}  # unsent bytes, and for how many looks
    while True:
        await asyncio.sleep(STALL_SECONDS / _LOOKS)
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
