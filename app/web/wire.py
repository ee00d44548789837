"""JSON in and out."""

import codecs
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ..core.errors import RequestError

MAX_BODY = 16 << 20  # also of a WebSocket frame; two million token ids fit

Json = dict[str, Any]
Shape = TypeVar("Shape")

encode = msgspec.json.Encoder().encode


def decode_fields(raw: bytes | str) -> Json:
    """The fields of a JSON object. A null one counts as left out."""
    try:
        value = msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"Send a JSON object; this could not be read: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("Send a JSON object, {...}, not a list or a bare value.")
    return {name: item for name, item in value.items() if item is not None}


async def read_fields(request: web.Request) -> Json:
    """The body's fields, whatever its content type: `curl -d` calls JSON a form."""
    if (request.content_length or 0) > MAX_BODY:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
    return decode_fields((await request.read()).removeprefix(codecs.BOM_UTF8))


def parse(fields: Json, shape: type[Shape]) -> Shape:
    """Check the types of the fields that `shape` names, and pass over the others."""
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError(f"{error}.".replace("- at `$.", "in `")) from None


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=encode(value), status=status, headers=headers, content_type="application/json"
    )
