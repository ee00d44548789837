"""Every failure, as a status and `{"error": {"message", "type", "code"}}`."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from ..core.errors import (
    ConflictError,
    ContextOverflowError,
    LayershiftError,
    NotFoundError,
    RequestError,
    SnapshotError,
    UnavailableError,
)
from .traffic import VISIT
from .wire import MAX_BODY, Json, json_response

log = logging.getLogger("layershift")


class ForbiddenError(LayershiftError):
    """The caller may not talk to this server."""


STATUSES: dict[type[LayershiftError], int] = {  # the first that fits
    NotFoundError: 404,
    RequestError: 400,
    ForbiddenError: 403,
    ConflictError: 409,
    UnavailableError: 503,
    SnapshotError: 507,
    LayershiftError: 500,
}
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
    507: "storage_error",
}
ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
KEPT_HEADERS = ("Allow", "Retry-After", "WWW-Authenticate")


def describe(error: Exception) -> Json:
    """What the client is told. A bug's details go to the log instead."""
    if isinstance(error, web.HTTPError):
        return _error(error.status, error.text or error.reason)
    if isinstance(error, ContextOverflowError):  # with llama-server's fields
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
        return _error(400, str(error)) | counts
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return _error(status, str(error))
    log.error("A request failed unexpectedly.", exc_info=error)
    return _error(500, "The server failed unexpectedly; its log has the details.")


def _error(status: int, message: str) -> Json:
    if visit := VISIT.get(None):
        visit.end(status)  # a stream that fails midway has sent 200, but is logged as a failure
    return {"message": message, "type": TYPES.get(status, "invalid_request_error"), "code": status}


def anthropic_error(error: Json) -> Json:
    kind = ANTHROPIC_TYPES.get(error["code"], error["type"])
    return {"type": "error", "error": error | {"type": kind}}


def _explain(refusal: web.HTTPError, request: web.Request) -> str:
    match refusal:
        case web.HTTPNotFound():
            return f"There is no route {request.path:.100}. The OpenAI API is under /v1."
        case web.HTTPMethodNotAllowed():
            allowed = " or ".join(sorted(refusal.allowed_methods))
            return f"{request.path:.100} takes {allowed}, not {request.method}."
        case web.HTTPRequestEntityTooLarge():
            return f"The body is over the limit of {MAX_BODY >> 20} MiB. Send less at once."
    return refusal.text or refusal.reason


@web.middleware
async def json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPError as refusal:
        error = _error(refusal.status, _explain(refusal, request))
        headers = {name: refusal.headers[name] for name in KEPT_HEADERS if name in refusal.headers}
    except (web.RequestPayloadError, ConnectionError):
        error = _error(400, "The body could not be read. Check its length and its encoding.")
    except Exception as failure:
        error = describe(failure)
    body = anthropic_error(error) if request.path.startswith("/v1/messages") else {"error": error}
    return json_response(body, error["code"], headers)
