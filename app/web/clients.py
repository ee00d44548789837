"""Where a request comes from, as far as its connection and any proxy's headers tell."""

import re

from aiohttp import HttpVersion10, web

_LOCAL = ("127.0.0.1", "::1")
_ADDRESS_HEADERS = ("X-Forwarded-For", "X-Real-IP", "X-Client-IP", "CF-Connecting-IP")
_PROXY_HEADER = re.compile(r"forwarded|via|x-forwarded-.*|.*-ip", re.IGNORECASE)
_WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([^:]*):\d+")


def is_proxied(request: web.Request) -> bool:
    """nginx adds no header unless it is told to, but by default it speaks HTTP/1.0."""
    return request.version == HttpVersion10 or _has_proxy_header(request)


def client_addresses(request: web.Request) -> tuple[str, ...]:
    """The peer's address and every forwarded one, or none for a direct client on this machine.

    A client can send such headers itself. But the peer's address and what a proxy appends stay
    among the results, so it cannot pass for another client.
    """
    peer = (request.remote or "").removeprefix("::ffff:")
    if peer in _LOCAL and not _has_proxy_header(request):
        return ()
    lists = [",".join(request.headers.getall(name, ())) for name in _ADDRESS_HEADERS]
    lists.append(",".join(hop.get("for", "") for hop in request.forwarded))
    return peer, *(",".join(map(_without_port, each.split(","))) for each in lists)


def _has_proxy_header(request: web.Request) -> bool:
    return any(map(_PROXY_HEADER.fullmatch, request.headers))


def _without_port(address: str) -> str:
    """A port changes with each connection."""
    match = _WITH_PORT.fullmatch(address.strip())
    return (match[1] or match[2] or "") if match else address.strip()
