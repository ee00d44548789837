"""Who may call. Any page that the user visits can reach loopback, so being local proves little."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from ..core.errors import SettingError
from .errors import ForbiddenError
from .keys import CALLER, Caller, Keys, Rights
from .traffic import route_of

DEFAULT_PORTS = {"http": ":80", "https": ":443"}
OPEN_ROUTES = ("/", "/static", "/health", "/v1/health")
SOCKET_RIGHTS = {"/ws/chat": Rights.API, "/ws/status": Rights.ADMIN}  # `accept` checks these
IN_A_HEADER = "Send it as `Authorization: Bearer KEY`, or `X-Api-Key: KEY`."


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _host_name(host: str) -> str:
    """The name in "Name:8080", "[::1]:8080" or a URL; empty if there is none."""
    try:
        return (urlsplit(host if "//" in host else f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _as_browsers_send(origin: str) -> str:
    scheme, separator, rest = origin.lower().partition("://")
    if origin != "*" and not (separator and rest):
        raise SettingError(f"--cors-origin takes * or a URL such as http://{origin}.")
    return scheme + separator + rest.split("/")[0].removesuffix(DEFAULT_PORTS.get(scheme, ""))


class Access:
    def __init__(
        self,
        *,
        loopback: bool = True,
        name: str = "",
        origins: Iterable[str] = (),
        hosts: Iterable[str] = (),
        keys: Keys | None = None,
        shares_cache: bool = False,
    ) -> None:
        """`name` is what it listens on. Unlike `hosts`, it makes no page on port 80 our own."""
        self._loopback, self._name = loopback, _host_name(name)
        self._keys, self._shares_cache = keys or Keys(), shares_cache
        self._origins = {_as_browsers_send(origin) for origin in origins}
        self._hosts = {_host_name(host) for host in hosts} - {""}

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        if host is not None and not self._answers_to(_host_name(host)):
            raise ForbiddenError(
                f"This server does not answer to {host!r:.100}. Allow the name with --allowed-host."
            )
        if origin is not None:
            if not (self._is_own(origin, host) or self._is_invited(origin)):
                raise ForbiddenError(
                    f"Pages from {origin!r:.100} may not call this server. "
                    "Allow them with --cors-origin."
                )
            if request.method == "OPTIONS":  # browsers send no key with it
                return _preflight(request)
        CALLER.set(caller := Caller(self._keys, request, self._shares_cache))
        route = route_of(request)
        if route not in OPEN_ROUTES and route not in SOCKET_RIGHTS:
            is_admin = route.startswith("/admin")
            caller.require(Rights.ADMIN if is_admin else Rights.API, IN_A_HEADER)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        if self._origins:
            response.headers.add("Vary", "Origin")
        if origin is not None and self._is_invited(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"

    def _answers_to(self, name: str) -> bool:
        # A stranger's name that resolves to 127.0.0.1 would make their page our own origin.
        is_ours = is_loopback(name) or (bool(name) and name == self._name)
        return not self._loopback or is_ours or not self._hosts.isdisjoint((name, "*"))

    def _is_own(self, origin: str, host: str | None) -> bool:
        # A reverse proxy may rewrite Host, and leave its own name in Origin alone.
        address = origin.lower().partition("://")[2]
        return bool(address) and (address == (host or "").lower() or address in self._hosts)

    def _is_invited(self, origin: str) -> bool:
        return not self._origins.isdisjoint((origin.lower(), "*"))


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", "*"),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
