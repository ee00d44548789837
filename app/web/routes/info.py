"""The routes that describe the server: `/health`, `/props`, `/v1/models`, `/openapi.json`."""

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
from ..http import BODY_STRUCTS, ENGINE, json_response, ready_engine

_STARTED = int(time.time())
VERSION = version("layershift")
_UNDOCUMENTED = ("/static/", "/ws/")  # the page's own files, and what OpenAPI cannot describe
_RESPONSE_TYPES = {"/": "text/html", "/metrics": "text/plain"}
_PARAMETERS = {"index": {"type": "integer", "minimum": 0}, "name": {"type": "string"}}
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
_REFERENCE = "#/components/schemas/{name}"
DOCUMENT = web.AppKey("openapi", Json)

routes = web.RouteTableDef()


class Error(msgspec.Struct):
    message: str
    type: str
    code: int


class ErrorResponse(msgspec.Struct):
    error: Error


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
    engine = ready_engine(request.app)
    tokenizer, properties = engine.tokenizer, engine.properties()

    def token_text(token: int | None) -> str:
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
            "bos_token": token_text(tokenizer.bos_id),
            "eos_token": token_text(tokenizer.eos_id),
            "build_info": f"layershift {VERSION}",
            **properties,
        }
    )


@routes.get("/v1/models")
@routes.get("/models")
async def models(request: web.Request) -> web.Response:
    """A list of the one model."""
    return json_response({"object": "list", "data": [_model(ready_engine(request.app))]})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    """The model, if this is its name."""
    engine = ready_engine(request.app)
    if request.match_info["name"] != engine.name:
        raise NotFoundError(f"This server has one model, {engine.name!r}.")
    return json_response(_model(engine))


@routes.get("/openapi.json")
async def openapi(request: web.Request) -> web.Response:
    """This document."""
    return json_response(request.app[DOCUMENT])


def document(router: web.UrlDispatcher) -> Json:
    """Build the OpenAPI document from the router and the structs that its handlers parse."""
    structs = dict.fromkeys(struct for each in BODY_STRUCTS.values() for struct in each)
    _, schemas = msgspec.json.schema_components([ErrorResponse, *structs], ref_template=_REFERENCE)
    for struct in structs:
        properties = schemas[struct.__name__]["properties"]
        for theirs, ours in struct.synonyms.items():
            if ours in properties:
                properties[theirs] = properties[ours] | {"description": f"Same as `{ours}`."}
    paths: Json = {}
    for route in router.routes():
        assert route.resource
        path = route.resource.canonical
        if route.method != "HEAD" and not path.startswith(_UNDOCUMENTED):
            paths.setdefault(path, {})[route.method.lower()] = _operation(path, route)
    about = "Unknown fields are ignored, and a null one counts as left out. Keys are needed "
    about += "only if the server was started with them; /admin takes the admin key."
    return {
        "openapi": "3.1.0",
        "info": {"title": "layershift", "version": VERSION, "description": about},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SCHEMES},
        "security": [{name: []} for name in _SCHEMES],
    }


def _model(engine: Engine) -> Json:
    properties = engine.properties()
    return {
        "id": engine.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "layershift",
        "meta": {
            "n_vocab": properties["vocabulary"],
            "n_ctx": properties["max_sequence_tokens"],
            "n_ctx_train": properties["trained_context"],
            "n_params": properties["parameters"],
            "size": properties["weight_bytes"],
        },
    }


def _operation(path: str, route: web.AbstractRoute) -> Json:
    structs = BODY_STRUCTS.get(route.handler, [])
    answers: Json = {_RESPONSE_TYPES.get(path, "application/json"): {}}
    if any("stream" in struct.__struct_fields__ for struct in structs):
        answers["text/event-stream"] = {}
    operation: Json = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", path)]),
        "summary": inspect.getdoc(route.handler),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _PARAMETERS[name]}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "200": {"description": "The answer.", "content": answers},
            "default": {"description": "What went wrong.", "content": _json(ErrorResponse)},
        },
    }
    if structs:
        operation["requestBody"] = {"required": True, "content": _json(*structs)}
    if path in OPEN_ROUTES:
        operation["security"] = []
    return operation


def _json(*structs: type[msgspec.Struct]) -> Json:
    parts = [{"$ref": _REFERENCE.format(name=struct.__name__)} for struct in structs]
    return {"application/json": {"schema": {"allOf": parts} if parts[1:] else parts[0]}}
