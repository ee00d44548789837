"""The layout: read it, watch it, change it."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from aiohttp import web

from .bodies import Fields, with_body
from .feed import FEED
from .sockets import Socket, accept
from .state import loaded
from .wire import Json, json_response

routes = web.RouteTableDef()

LAYER_ENDS = msgspec.Meta(extra_json_schema={"type": "array", "items": {"type": "integer"}})


class ResizeBody(Fields):
    boundaries: Annotated[Any, LAYER_ENDS]  # the engine can say best what is wrong with these
    dry_run: bool = False
    expected_version: int | None = None


class BudgetBody(Fields):
    bytes: int


class BalancerBody(Fields):
    enabled: bool | None = None
    objective: str | None = None


@routes.get("/admin/shards")
async def shards(request: web.Request) -> web.Response:
    """The layout, and each shard's load and memory."""
    return json_response(loaded(request.app).status())


@routes.post("/admin/resize")
@with_body
async def resize(request: web.Request, body: ResizeBody) -> web.Response:
    """Move layers between shards."""
    engine = loaded(request.app)
    outcome = await engine.resize(
        body.boundaries, dry_run=body.dry_run, expected_version=body.expected_version
    )
    return json_response(outcome)


@routes.put("/admin/shards/{index:[0-9]{1,9}}/budget")
@with_body
async def budget(request: web.Request, body: BudgetBody) -> web.Response:
    """Give a shard a new memory budget."""
    engine, index = loaded(request.app), int(request.match_info["index"])
    if index >= len(engine.status()["shards"]):
        raise web.HTTPNotFound
    return json_response(await engine.set_budget(index, body.bytes))


@routes.get("/admin/balancer")
async def balancer(request: web.Request) -> web.Response:
    """The balancer's settings and recent decisions."""
    return json_response(loaded(request.app).balancer())


@routes.put("/admin/balancer")
@with_body
async def set_balancer(request: web.Request, body: BalancerBody) -> web.Response:
    """Switch the balancer, or change its objective."""
    engine = loaded(request.app)
    return json_response(engine.balancer(body.enabled, body.objective))


@routes.get("/ws/status")
async def watch(request: web.Request) -> web.StreamResponse:
    async def push(socket: Socket) -> None:
        feed, is_page = request.app[FEED], request.query.get("view") == "dashboard"
        socket.spawn(_send_all(feed.changes() if is_page else feed.statuses(), socket))
        async for _ in socket.frames():
            pass  # reading answers pings, and notices when the client leaves

    return await accept(request, push)


async def _send_all(frames: AsyncIterator[Json], socket: Socket) -> None:
    async for frame in frames:
        await socket.send(frame)
