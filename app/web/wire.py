"""JSON in and out."""

import asyncio
import codecs
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ..core.errors import RequestError
from .bulk import check_bulk
from .traffic import VISIT

MAX_BODY = 16 << 20  # also of a WebSocket frame, and of a body once it is unpacked
BODY_SECONDS = 120.0

Json = dict[str, Any]
Shape = TypeVar("Shape")

encode = msgspec.json.Encoder().encode


async def decode_fields(raw: bytes) -> Json:
    """The fields of a JSON object. A null one counts as left out."""
    await check_bulk(raw)
    try:
        value = msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"Send a JSON object; this could not be read: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("Send a JSON object, {...}, not a list or a bare value.")
    return {name: item for name, item in value.items() if item is not None}


async def read_fields(request: web.Request) -> Json:
    """The body's fields, whatever its content type: `curl -d` calls JSON a form."""
    _check_size(request.content_length or 0)
    visit, body = VISIT.get(), bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.content.iter_any():
                body += piece
                _check_size(len(body))
                visit.hold(len(piece))
    except TimeoutError:
        message = f"The body did not arrive within {BODY_SECONDS:g} seconds. Send it again."
        raise web.HTTPRequestTimeout(text=message) from None
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding in ("", "identity"):
        raw = bytes(body)
    else:
        raw = await asyncio.to_thread(_unpack, body, encoding)
        visit.hold(len(raw))
    return await decode_fields(raw.removeprefix(codecs.BOM_UTF8))


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_BODY:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY, nbytes)


def _unpack(body: bytearray, encoding: str) -> bytes:
    """Not left to aiohttp, which would unpack on the loop, and go on after a refusal."""
    if encoding not in ("gzip", "deflate"):
        message = f"Content-Encoding may be gzip or deflate, not {encoding!r:.40}."
        raise web.HTTPUnsupportedMediaType(text=message)
    try:
        raw = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, MAX_BODY + 1)
    except zlib.error:
        raise RequestError(f"The body is not {encoding}. Check its Content-Encoding.") from None
    _check_size(len(raw))
    return raw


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
