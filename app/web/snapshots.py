"""`/admin/snapshots`: list them, pin a prefix under a name, and delete them."""

from urllib.parse import unquote

from aiohttp import web

from ..core.errors import RequestError
from .bodies import Fields, with_body
from .prompts import Messages, Tools, template_variables
from .state import loaded
from .wire import Json, json_response

routes = web.RouteTableDef()


class PinBody(Fields):
    name: str
    messages: Messages | None = None
    prompt: str | list[int] | None = None
    tools: Tools | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None


@routes.get("/admin/snapshots")
async def snapshots(request: web.Request) -> web.Response:
    """What each tier holds."""
    return json_response(await loaded(request.app).snapshots())


@routes.post("/admin/snapshots")
@with_body
async def pin(request: web.Request, body: PinBody) -> web.Response:
    """Compute a prefix, and keep it on disk under a name."""
    engine = loaded(request.app)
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


@routes.delete("/admin/snapshots")
async def delete_automatic(request: web.Request) -> web.Response:
    """Delete this model's automatic snapshots from every tier."""
    return json_response({"deleted": await loaded(request.app).delete_automatic_snapshots()})


@routes.delete("/admin/snapshots/{name:(?s:.+)}")
async def delete(request: web.Request) -> web.Response:
    """Delete a pinned snapshot."""
    # From the path as it was sent: versions of aiohttp differ on how often they decode it.
    name = unquote(request.rel_url.raw_path.split("/", 3)[3])
    if name == " ":  # the dashboard's way, as a browser cannot put "." or ".." in a path
        name = request.query.get("name", name)
    await loaded(request.app).delete_snapshot(name)
    return json_response({"name": name, "deleted": True})
