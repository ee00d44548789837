"""What the server counts as it works. `metrics.py` serves it.

The requests in progress: how many there may be, a log line for each, and the wait for the last.

A `Visit` is one HTTP request, or one message on the chat socket. Whatever works for it finds it in
`VISIT`, so no route has to pass it on, and none can forget to.

One sequence's tokens and times, on their way to the log line and the metrics.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Histogram

from ..core.errors import RequestError
from ..core.request import Chunk, Request

LAG_SECONDS = 0.05  # between samples
_SHORT = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_LONG = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

log = logging.getLogger("layershift.service")

MAX_HELD_BYTES = 512 << 20  # the bodies of all requests in progress
RETRY_AFTER = {"Retry-After": "1"}
LEFT = 499  # nginx's status for a client that left before the end
POLLED = ("/health", "/v1/health", "/metrics", "/admin/", "/ws/status", "/static")


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"layershift_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"layershift_{name}_seconds"
            return Histogram(name, meaning, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were reused.")
        self.completion_tokens = counter("completion_tokens", "Tokens generated.")
        self.first_token = seconds("first_token", "From a request to its first token.", _LONG)
        self.inter_token = seconds("inter_token", "From a token to the next.", _SHORT)
        self._lag = seconds("event_loop_lag", "How late a timer fires, while serving.", _SHORT)
        self._is_sampling = False

    def sample_lag(self, is_busy: Callable[[], bool]) -> None:
        """For as long as `is_busy`, so that an idle server has no timer."""
        loop = asyncio.get_running_loop()

        def wait() -> None:
            loop.call_later(LAG_SECONDS, sample, time.perf_counter() + LAG_SECONDS)

        def sample(due: float) -> None:
            self._lag.observe(max(0, time.perf_counter() - due))
            self._is_sampling = is_busy()
            if self._is_sampling:
                wait()

        if not self._is_sampling:
            self._is_sampling = True
            wait()


def route_of(request: web.Request) -> str:
    """The pattern that matched, and so never the client's own text."""
    resource = request.match_info.route.resource
    route = resource.canonical if resource else "unknown"
    return "/static" if route.startswith("/static/") else route


class ActiveRequest:
    def __init__(self, limiter: RequestLimiter) -> None:
        self.limiter = limiter
        self.status: int | None = None  # the first word on it stands
        self.started = time.perf_counter()
        self.first_token: float | None = None  # seconds after the start
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.places = self.nbytes = 0

    def end(self, status: int) -> None:
        self.status = self.status or status

    def occupy(self, places: int) -> None:
        """Hold this many places, one for each unfinished sequence, or be refused."""
        limiter = self.limiter
        if places > limiter.places:
            raise RequestError(
                f"{places} choices are more than the {limiter.places} that may run or wait at "
                "once. Ask for fewer, or start with a larger --max-queue."
            )
        if limiter.occupied + places - self.places > limiter.places:
            raise _busy(f"{limiter.occupied} of its {limiter.places} places are taken")
        limiter.occupied += places - self.places
        self.places = places

    def hold(self, nbytes: int) -> None:
        """Account for more of the body."""
        if self.limiter.held_bytes + nbytes > MAX_HELD_BYTES:
            raise _busy(f"it holds {MAX_HELD_BYTES >> 20} MiB of requests")
        self.limiter.held_bytes += nbytes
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


class RequestLimiter:
    def __init__(self, places: int) -> None:
        self.places = places  # for sequences, running or waiting
        self.occupied = self.held_bytes = 0
        self.meters = ServerMetrics()
        self._active: set[ActiveRequest] = set()
        self.is_draining = False
        self._idle = asyncio.Event()

    @contextmanager
    def active(self, route: str, title: str, is_polled: bool = False) -> Iterator[ActiveRequest]:
        """`title` starts its line in the log. Polling gets a line only if it is refused."""
        active = ActiveRequest(self)
        token = ACTIVE_REQUEST.set(active)
        self._active.add(active)
        self.meters.sample_lag(lambda: bool(self._active))
        try:
            yield active
        finally:
            ACTIVE_REQUEST.reset(token)
            active.end(LEFT)
            self.occupied -= active.places
            self.held_bytes -= active.nbytes
            self.excuse(active)
            self.meters.requests.labels(route, active.status).inc()
            if not is_polled or active.status in range(400, LEFT):
                log.info("%s %s", title, active.summary())

    def excuse(self, active: ActiveRequest) -> None:
        """A drain need not wait for it."""
        self._active.discard(active)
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
        with self.active(route, f"{request.remote} {request.method} {shown}", is_polled) as active:
            response = await handler(request)
            with suppress(ConnectionError):  # sent here, as a reply ends when it has been taken
                await response.prepare(request)
                await response.write_eof()
                active.end(response.status)
            return response

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A full queue refuses before the body is read. It never locks the admin out."""
        route = route_of(request)
        if route != "/metrics":
            self.check_open()
        if request.method == "POST" and not route.startswith("/admin/"):
            ACTIVE_REQUEST.get().occupy(1)
        return await handler(request)


ACTIVE_REQUEST: ContextVar[ActiveRequest] = ContextVar("visit")
LIMITER = web.AppKey("traffic", RequestLimiter)


class RequestStats:
    def __init__(self, active: ActiveRequest, request: Request) -> None:
        self._track, self._meters = active, active.limiter.meters
        self._prompt_tokens = len(request.prompt)
        self._is_echo = request.echo  # the first chunk is then the prompt
        self._generated = 0
        self._latest: float | None = None

    def count(self, chunk: Chunk) -> None:
        if self._is_echo and not chunk.usage:
            self._is_echo = False
            return
        active, meters, now = self._track, self._meters, time.perf_counter()
        if self._latest is None:
            meters.first_token.observe(now - active.started)
            meters.prompt_tokens.inc(self._prompt_tokens)
            active.first_token = active.first_token or now - active.started
            active.prompt_tokens += self._prompt_tokens
        else:
            meters.inter_token.observe(now - self._latest)
        self._latest = now
        new = chunk.usage.completion_tokens - self._generated if chunk.usage else len(chunk.tokens)
        self._generated += new
        meters.completion_tokens.inc(new)
        active.completion_tokens += new
        if chunk.usage:
            meters.cached_tokens.inc(chunk.usage.cached_tokens)
            active.cached_tokens += chunk.usage.cached_tokens
