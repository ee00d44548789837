"""A handler names the structs of its body once, for the parser and for `/openapi.json`."""

from collections.abc import Awaitable, Callable, Collection
from functools import wraps
from typing import ClassVar, Self, get_type_hints

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ..core.errors import RequestError
from .state import loaded
from .wire import Json, parse, read_fields


class Fields(msgspec.Struct, kw_only=True):
    # Fields to refuse where a route lacks them, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Other servers' names for our fields. Ours wins where both are sent.
    synonyms: ClassVar[dict[str, str]] = {}

    @classmethod
    def read(cls, sent: Json, known: Collection[str] = ()) -> Self:
        """`known` are the fields that the route's other structs take."""
        for name, harmless in cls.unsupported.items():
            is_taken = name in known or name in cls.__struct_encode_fields__
            if name in sent and not is_taken and sent[name] not in harmless:
                raise RequestError(f"This route does not support `{name}`. Leave it out.")
        renamed = {ours: sent[theirs] for theirs, ours in cls.synonyms.items() if theirs in sent}
        return parse(renamed | sent, cls)


SHAPES: dict[Handler, list[type[Fields]]] = {}


def with_body(handler: Callable[..., Awaitable[web.StreamResponse]]) -> Handler:
    """Fill each parameter after the request from the body, once the model has loaded."""
    _, *shapes, _ = get_type_hints(handler).values()
    known = {name for shape in shapes for name in shape.__struct_encode_fields__}

    @wraps(handler)
    async def read(request: web.Request) -> web.StreamResponse:
        loaded(request.app)
        sent = await read_fields(request)
        return await handler(request, *(shape.read(sent, known) for shape in shapes))

    SHAPES[read] = shapes
    return read
