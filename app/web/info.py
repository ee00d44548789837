"""What is being served, and whether it works: `/health`, `/props`, `/v1/models`."""

import time
from dataclasses import asdict
from importlib.metadata import version

from aiohttp import web

from ..core.errors import NotFoundError, UnavailableError
from ..engine import Engine
from .keys import CALLER, Rights
from .state import ENGINE, loaded
from .wire import Json, json_response

routes = web.RouteTableDef()

STARTED = int(time.time())
VERSION = version("layershift")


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
            "chat_template": engine.template.source,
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
