"""All the routes, on a socket."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..engine import Engine
from . import (
    admin,
    chat,
    completions,
    conversation,
    dashboard,
    info,
    messages,
    metrics,
    openapi,
    responses,
    snapshots,
    tokens,
)
from .access import Access
from .errors import json_errors
from .feed import FEED, Feed
from .sockets import CLOSE_SECONDS, SOCKETS, close_all
from .stalls import drop_stalled
from .state import ENGINE
from .traffic import TRAFFIC, Traffic

IDLE_SECONDS = 180.0  # longer than proxies keep theirs, so that they are the ones to close

# aiohttp would log malformed HTTP with a traceback that quotes it, keys and all.
protocol_log = logging.getLogger("layershift.http")
protocol_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


def create_app(engine: Engine, access: Access, traffic: Traffic) -> web.Application:
    app = web.Application(middlewares=[traffic.record, json_errors, access.guard, traffic.admit])
    app[ENGINE] = engine
    app[TRAFFIC] = traffic
    app[FEED] = Feed(engine, traffic)
    app[SOCKETS] = set()
    replies = (chat, completions, messages, responses, conversation)
    for module in (info, metrics, openapi, *replies, tokens, admin, snapshots):
        app.add_routes(module.routes)
    app.add_routes(dashboard.routes())
    app[openapi.DOCUMENT] = openapi.document(app.router)
    app.on_response_prepare.append(access.add_cors_headers)
    app.on_shutdown.append(close_all)
    return app


@asynccontextmanager
async def serving(
    engine: Engine, listener: socket.socket, access: Access, max_queue: int
) -> AsyncIterator[Traffic]:
    """Answer on `listener`. The engine need not have started: until it has, routes say 503."""
    traffic = Traffic(engine.settings.parallel + max_queue)
    runner = web.AppRunner(
        create_app(engine, access, traffic),
        handler_cancellation=True,  # a client that leaves cancels its handler, and so its sequence
        shutdown_timeout=CLOSE_SECONDS,
        keepalive_timeout=IDLE_SECONDS,
        auto_decompress=False,
        access_log=None,
        logger=protocol_log,
    )
    await runner.setup()
    assert runner.server
    sweeper = asyncio.create_task(drop_stalled(runner.server))
    recorder = asyncio.create_task(runner.app[FEED].history.record())
    try:
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        yield traffic
    finally:
        sweeper.cancel()
        recorder.cancel()
        await runner.cleanup()
