"""What is being served, and whether it works: `/health`, `/props`, `/v1/models`.

`/openapi.json`, from the router and the structs that its handlers parse.
"""

import inspect
import re
import time
from dataclasses import asdict
from importlib.metadata import version

import msgspec
from aiohttp import web

from ...core.errors import NotFoundError, UnavailableError
from ...core.request import Json
from ...engine import Engine
from ..auth import CALLER, OPEN_ROUTES, Rights
from ..http import ENGINE, SHAPES, json_response, loaded

routes = web.RouteTableDef()

STARTED = int(time.time())
VERSION = version("layershift")
LEFT_OUT = ("/static/", "/ws/")  # the page's own files, and what OpenAPI cannot describe
RESPONSE_TYPES = {"/": "text/html", "/metrics": "text/plain"}
PARAMETERS = {"index": {"type": "integer", "minimum": 0}, "name": {"type": "string"}}
SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
REFERENCE = "#/components/schemas/{name}"


@routes.get("/health")
@routes.get("/v1/health")
async def health(request: web.Request) -> web.Response:
    """Whether a request would work now."""
    engine = request.app[ENGINE]
    if problem := engine.problem:
        is_private = engine.ready and not CALLER.get().may(Rights.API)
        raise UnavailableError("Requests would fail; the log says why." if is_private else problem)
    return json_response({"status": "ok"})


@routes.get("/props")
async def props(request: web.Request) -> web.Response:
    """llama-server's properties, and the model's size and kernels."""
    engine = loaded(request.app)
    tokenizer, properties = engine.tokenizer, engine.properties()

    def spell(token: int | None) -> str:
        return (
            "" if token is None else tokenizer.piece(token, special=True).decode(errors="replace")
        )

    return json_response(
        {
            "default_generation_settings": {
                "n_ctx": properties["max_sequence_tokens"],
                "params": asdict(engine.sampling),
            },
            "total_slots": engine.settings.parallel,
            "model_alias": engine.name,
            "model_path": str(engine.path),
            "modalities": {"vision": False, "video": False, "audio": False},
            "endpoint_slots": False,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "is_sleeping": False,
            "chat_template": engine.prompts.template.source,
            "bos_token": spell(tokenizer.bos_id),
            "eos_token": spell(tokenizer.eos_id),
            "build_info": f"layershift {VERSION}",
            **properties,
        }
    )


@routes.get("/v1/models")
@routes.get("/models")
async def models(request: web.Request) -> web.Response:
    """A list of the one model."""
    return json_response({"object": "list", "data": [_model(loaded(request.app))]})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    """The model, if this is its name."""
    engine = loaded(request.app)
    if request.match_info["name"] != engine.name:
        raise NotFoundError(f"This server has one model, {engine.name!r}.")
    return json_response(_model(engine))


def _model(engine: Engine) -> Json:
    properties = engine.properties()
    return {
        "id": engine.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "layershift",
        "meta": {
            "n_vocab": properties["vocabulary"],
            "n_ctx": properties["max_sequence_tokens"],
            "n_ctx_train": properties["trained_context"],
            "n_params": properties["parameters"],
            "size": properties["weight_bytes"],
        },
    }


DOCUMENT = web.AppKey("openapi", Json)


class Error(msgspec.Struct):
    message: str
    type: str
    code: int


class ErrorResponse(msgspec.Struct):
    error: Error


@routes.get("/openapi.json")
async def openapi(request: web.Request) -> web.Response:
    """This document."""
    return json_response(request.app[DOCUMENT])


def document(router: web.UrlDispatcher) -> Json:
    shapes = dict.fromkeys(shape for each in SHAPES.values() for shape in each)
    _, schemas = msgspec.json.schema_components([ErrorResponse, *shapes], ref_template=REFERENCE)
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
    answers: Json = {RESPONSE_TYPES.get(path, "application/json"): {}}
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
            "default": {"description": "What went wrong.", "content": _json(ErrorResponse)},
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
