"""All the routes, on a socket."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from ..engine import Engine
from . import admin, chat, completions, conversation, dashboard, info, metrics, snapshots
from .access import Access
from .errors import json_errors
from .sockets import CLOSE_SECONDS, SOCKETS, close_all
from .state import ENGINE
from .wire import MAX_BODY


def create_app(engine: Engine, access: Access) -> web.Application:
    app = web.Application(middlewares=[json_errors, access.guard], client_max_size=MAX_BODY)
    app[ENGINE] = engine
    app[SOCKETS] = set()
    for module in (info, metrics, chat, completions, admin, snapshots, conversation):
        app.add_routes(module.routes)
    app.add_routes(dashboard.routes())
    app.on_response_prepare.append(access.add_cors_headers)
    app.on_shutdown.append(close_all)
    return app


@asynccontextmanager
async def serving(engine: Engine, listener: socket.socket, access: Access) -> AsyncIterator[None]:
    """Answer on `listener`. The engine need not have started: until it has, routes say 503."""
    runner = web.AppRunner(
        create_app(engine, access),
        handler_cancellation=True,  # a client that leaves cancels its handler, and so its sequence
        shutdown_timeout=CLOSE_SECONDS,
        access_log=None,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        await runner.cleanup()
