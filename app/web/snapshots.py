"""`/admin/snapshots`: list them, pin a prefix under a name, and delete it."""

from typing import Annotated
from urllib.parse import unquote

import msgspec
from aiohttp import web

from ..core.errors import RequestError
from .options import template_variables
from .state import loaded
from .wire import Json, json_response, parse, read_fields

routes = web.RouteTableDef()


class PinBody(msgspec.Struct):
    name: str
    messages: Annotated[list[Json], msgspec.Meta(min_length=1)] | None = None
    prompt: str | list[int] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None


@routes.get("/admin/snapshots")
async def snapshots(request: web.Request) -> web.Response:
    return json_response(await loaded(request.app).snapshots())


@routes.post("/admin/snapshots")
async def pin(request: web.Request) -> web.Response:
    engine = loaded(request.app)
    body = parse(await read_fields(request), PinBody)
    if (body.messages is None) == (body.prompt is None):
        raise RequestError("Send either `messages` or `prompt`: the prefix to compute and pin.")
    if body.prompt is not None:
        tokens = await engine.encode(body.prompt)
    else:
        # Without the assistant's header, since any message may come next.
        variables = template_variables(body.chat_template_kwargs, body.reasoning_effort)
        tokens = await engine.encode_chat(
            body.messages, body.tools or None, variables, add_generation_prompt=False
        )
    return json_response(await engine.pin_snapshot(body.name, tokens))


@routes.delete("/admin/snapshots/{name:(?s:.+)}")
async def delete(request: web.Request) -> web.Response:
    # From the path as it was sent: versions of aiohttp differ on how often they decode it.
    name = unquote(request.rel_url.raw_path.split("/", 3)[3])
    await loaded(request.app).delete_snapshot(name)
    return json_response({"name": name, "deleted": True})
