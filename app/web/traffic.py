"""The requests in progress: how many there may be, a log line for each, and the wait for the last.

A `Visit` is one HTTP request, or one message on the chat socket. Whatever works for it finds it in
`VISIT`, so no route has to pass it on, and none can forget to.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from ..core.errors import RequestError
from .meters import Meters

log = logging.getLogger("layershift.service")

MAX_HELD_BYTES = 512 << 20  # the bodies of all requests in progress
RETRY_AFTER = {"Retry-After": "1"}
LEFT = 499  # nginx's status for a client that left before the end
POLLED = ("/health", "/v1/health", "/metrics", "/admin/", "/ws/status", "/static")


def route_of(request: web.Request) -> str:
    """The pattern that matched, and so never the client's own text."""
    resource = request.match_info.route.resource
    route = resource.canonical if resource else "unknown"
    return "/static" if route.startswith("/static/") else route


class Visit:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self.status: int | None = None  # the first word on it stands
        self.started = time.perf_counter()
        self.first_token: float | None = None  # seconds after the start
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.places = self.nbytes = 0

    def end(self, status: int) -> None:
        self.status = self.status or status

    def occupy(self, places: int) -> None:
        """Hold this many places, one for each unfinished sequence, or be refused."""
        traffic = self.traffic
        if places > traffic.places:
            raise RequestError(
                f"{places} choices are more than the {traffic.places} that may run or wait at "
                "once. Ask for fewer, or start with a larger --max-queue."
            )
        if traffic.occupied + places - self.places > traffic.places:
            raise _busy(f"{traffic.occupied} of its {traffic.places} places are taken")
        traffic.occupied += places - self.places
        self.places = places

    def hold(self, nbytes: int) -> None:
        """Account for more of the body."""
        if self.traffic.held_bytes + nbytes > MAX_HELD_BYTES:
            raise _busy(f"it holds {MAX_HELD_BYTES >> 20} MiB of requests")
        self.traffic.held_bytes += nbytes
        self.nbytes += nbytes

    def summary(self) -> str:
        words = [str(self.status)]
        if self.first_token is not None:
            words.append(
                f"prompt={self.prompt_tokens} cached={self.cached_tokens} "
                f"completion={self.completion_tokens} first_ms={1000 * self.first_token:.0f}"
            )
        return " ".join([*words, f"total_ms={1000 * (time.perf_counter() - self.started):.0f}"])


def _busy(why: str) -> web.HTTPError:
    message = f"The server's queue is full: {why}. Try again shortly."
    return web.HTTPTooManyRequests(text=message, headers=RETRY_AFTER)


class Traffic:
    def __init__(self, places: int) -> None:
        self.places = places  # for sequences, running or waiting
        self.occupied = self.held_bytes = 0
        self.meters = Meters()
        self._active: set[Visit] = set()
        self.is_draining = False
        self._idle = asyncio.Event()

    @contextmanager
    def visit(self, route: str, title: str, is_polled: bool = False) -> Iterator[Visit]:
        """`title` starts its line in the log. Polling gets a line only if it is refused."""
        visit = Visit(self)
        token = VISIT.set(visit)
        self._active.add(visit)
        self.meters.sample_lag(lambda: bool(self._active))
        try:
            yield visit
        finally:
            VISIT.reset(token)
            visit.end(LEFT)
            self.occupied -= visit.places
            self.held_bytes -= visit.nbytes
            self.excuse(visit)
            self.meters.requests.labels(route, visit.status).inc()
            if not is_polled or visit.status in range(400, LEFT):
                log.info("%s %s", title, visit.summary())

    def excuse(self, visit: Visit) -> None:
        """A drain need not wait for it."""
        self._active.discard(visit)
        if not self._active:
            self._idle.set()

    def check_open(self) -> None:
        if self.is_draining:
            message = "The server is shutting down. Try again once it is back."
            raise web.HTTPServiceUnavailable(text=message, headers=RETRY_AFTER)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give those in progress this long to end."""
        self.is_draining = True
        if self._active:
            count = len(self._active)
            log.info("Stopping: %d in progress, with up to %g s to end", count, seconds)
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)

    @web.middleware
    async def record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        route = route_of(request)
        shown = quote(request.path, errors="replace")[:80] if route == "unknown" else route
        is_polled = request.method in ("GET", "HEAD") and route.startswith(POLLED)
        with self.visit(route, f"{request.remote} {request.method} {shown}", is_polled) as visit:
            response = await handler(request)
            with suppress(ConnectionError):  # sent here, as a reply ends when it has been taken
                await response.prepare(request)
                await response.write_eof()
                visit.end(response.status)
            return response

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A full queue refuses before the body is read. It never locks the admin out."""
        route = route_of(request)
        if route != "/metrics":
            self.check_open()
        if request.method == "POST" and not route.startswith("/admin/"):
            VISIT.get().occupy(1)
        return await handler(request)


VISIT: ContextVar[Visit] = ContextVar("visit")
TRAFFIC = web.AppKey("traffic", Traffic)
