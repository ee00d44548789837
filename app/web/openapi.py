"""`/openapi.json`, from the router and the structs that its handlers parse."""

import inspect
import re

import msgspec
from aiohttp import web

from .access import OPEN_ROUTES
from .bodies import SHAPES
from .info import VERSION
from .wire import Json, json_response

routes = web.RouteTableDef()

LEFT_OUT = ("/static/", "/ws/")  # the page's own files, and what OpenAPI cannot describe
CONTENT_TYPES = {"/": "text/html", "/metrics": "text/plain"}
PARAMETERS = {"index": {"type": "integer", "minimum": 0}, "name": {"type": "string"}}
SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
REFERENCE = "#/components/schemas/{name}"
DOCUMENT = web.AppKey("openapi", Json)


class Error(msgspec.Struct):
    message: str
    type: str
    code: int


class Refusal(msgspec.Struct):
    error: Error


@routes.get("/openapi.json")
async def openapi(request: web.Request) -> web.Response:
    """This document."""
    return json_response(request.app[DOCUMENT])


def document(router: web.UrlDispatcher) -> Json:
    shapes = dict.fromkeys(shape for each in SHAPES.values() for shape in each)
    _, schemas = msgspec.json.schema_components([Refusal, *shapes], ref_template=REFERENCE)
    for shape in shapes:
        properties = schemas[shape.__name__]["properties"]
        for theirs, ours in shape.synonyms.items():
            if ours in properties:
                properties[theirs] = properties[ours] | {"description": f"Same as `{ours}`."}
    paths: Json = {}
    for route in router.routes():
        assert route.resource
        path = route.resource.canonical
        if route.method != "HEAD" and not path.startswith(LEFT_OUT):
            paths.setdefault(path, {})[route.method.lower()] = _operation(path, route)
    about = "Unknown fields are ignored, and a null one counts as left out. Keys are needed "
    about += "only if the server was started with them; /admin takes the admin key."
    return {
        "openapi": "3.1.0",
        "info": {"title": "layershift", "version": VERSION, "description": about},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": SCHEMES},
        "security": [{name: []} for name in SCHEMES],
    }


def _operation(path: str, route: web.AbstractRoute) -> Json:
    shapes = SHAPES.get(route.handler, [])
    answers: Json = {CONTENT_TYPES.get(path, "application/json"): {}}
    if any("stream" in shape.__struct_fields__ for shape in shapes):
        answers["text/event-stream"] = {}
    operation: Json = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", path)]),
        "summary": inspect.getdoc(route.handler),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": PARAMETERS[name]}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "200": {"description": "The answer.", "content": answers},
            "default": {"description": "What went wrong.", "content": _json(Refusal)},
        },
    }
    if shapes:
        operation["requestBody"] = {"required": True, "content": _json(*shapes)}
    if path in OPEN_ROUTES:
        operation["security"] = []
    return operation


def _json(*shapes: type[msgspec.Struct]) -> Json:
    parts = [{"$ref": REFERENCE.format(name=shape.__name__)} for shape in shapes]
    return {"application/json": {"schema": {"allOf": parts} if parts[1:] else parts[0]}}
