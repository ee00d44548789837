"""`layershift serve`.

A server's life: take the port, load the model, answer until a signal.

The log of requests, on standard output. A pipe that nobody reads must not stop the server.
"""

import asyncio
import errno
import gc
import ipaddress
import logging
import os
import queue
import resource
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import typer
import uvloop

from ..core.config import Settings, split_list
from ..core.errors import SettingError
from ..core.layout import describe_layers
from . import args
from .args import api_keys_of, is_shared, key_of, model_of, settings_of, with_shared_flags
from .plan import describe_tiers
from .terminal import Terminal

# Each step waits this long for the GIL, several times, while a thread works on a huge request.
_SWITCH_SECONDS = 0.001
MAX_LINES = 10_000  # that wait to be written; later ones are lost
_FLUSH_SECONDS = 1.0


@with_shared_flags
def serve(
    invocation: typer.Context,
    alias: args.Alias = None,
    chat_template_file: args.ChatTemplateFile = None,
    host: args.Host = "127.0.0.1",
    port: args.Port = 8080,
    cors_origins: args.CorsOrigins = None,
    allowed_hosts: args.AllowedHosts = None,
    api_keys: args.ApiKeys = None,
    api_key_file: args.ApiKeyFile = None,
    admin_key: args.AdminKey = None,
    max_queue: args.MaxQueue = 1024,
    drain_seconds: args.DrainSeconds = 30,
    cache_scope: args.CacheScope = "client",
    temperature: args.Temperature = None,
    top_k: args.TopK = None,
    top_p: args.TopP = None,
    min_p: args.MinP = None,
    repeat_penalty: args.RepeatPenalty = None,
    **_: object,
) -> None:
    """Serve the OpenAI API and the dashboard."""
    pass

    named, settings = model_of(invocation), settings_of(invocation)
    service = Service(
        host=host,
        origins=split_list(cors_origins or ()),
        allowed_hosts=split_list(allowed_hosts or ()),
        api_keys=api_keys_of(api_keys, api_key_file),
        admin_key=key_of("--admin-key", admin_key),
        shares_cache=is_shared(cache_scope),
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )
    with listen(host, port) as listener:
        run(named, settings, listener, service)


@dataclass(frozen=True)
class Service:
    """The flags that concern the web server and not the engine."""

    host: str
    origins: Sequence[str]
    allowed_hosts: Sequence[str]
    api_keys: Sequence[str] = field(repr=False)
    admin_key: str | None = field(repr=False)
    shares_cache: bool
    max_queue: int
    drain_seconds: float


def listen(host: str, port: int) -> socket.socket:
    """Done first, so that a taken port fails now and not after minutes of loading."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (socket.gaierror, UnicodeError):
        raise SettingError(f"--host {host!r} is not an address or a known name.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingError(f"Port {port} is in use. Choose another with --port.") from None
        reason = os.strerror(error.errno) if error.errno else error
        raise SettingError(f"Cannot listen on --host {host} --port {port}: {reason}.") from None


def run(model: str | None, settings: Settings, listener: socket.socket, service: Service) -> None:
    async def main(terminal: Terminal) -> None:
        _cancel_on_signal()  # before the slow imports: an exception inside torch's can abort
        from ..engine import Engine
        from ..web.app import serving
        from ..web.auth import Access, Keys

        loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        admin_key = service.admin_key
        if (service.allowed_hosts or not loopback) and not (admin_key or service.api_keys):
            admin_key = secrets.token_urlsafe(24).replace("-", "x")  # so it never reads as a flag
            terminal.say(f"Admin key: {admin_key}")
            terminal.say("Anyone who reaches this port can generate. --api-key stops that.")
        access = Access(
            loopback=loopback,
            name=service.host,
            origins=service.origins,
            hosts=service.allowed_hosts,
            keys=Keys(service.api_keys, admin_key),
            shares_cache=service.shares_cache,
        )
        engine = Engine(model, settings, terminal.progress)
        async with serving(engine, listener, access, service.max_queue) as limiter:
            try:
                terminal.say(f"Listening on port {listener.getsockname()[1]}; loading the model")
                await engine.start()
                gc.freeze()  # later collections skip all that is loaded, and so stay short
                terminal.clear_bars()
                status = engine.status()
                for shard in status["shards"]:
                    layers = describe_layers(shard["start"], shard["end"])
                    terminal.say(f"  {shard['device']}: {layers}")
                budgets = (status["snapshots"][tier]["budget_bytes"] for tier in ("memory", "disk"))
                terminal.say(describe_tiers(settings, *budgets))
                terminal.say(f"Serving {engine.name} at {_url(listener)}")
                await asyncio.Event().wait()
            finally:
                await limiter.drain(service.drain_seconds)
                await engine.close()  # before the sockets, so that late replies can say why

    _allow_many_connections()
    sys.setswitchinterval(_SWITCH_SECONDS)
    with Terminal() as terminal, journal(), suppress(asyncio.CancelledError):
        uvloop.run(main(terminal))


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below the length of the queue."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _cancel_on_signal() -> None:
    """The first signal cancels the running task. A second Ctrl-C or SIGTERM exits at once; a
    second SIGHUP does not, since a closing terminal sends two."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    def stop(number: int) -> None:
        if not task.cancelling():
            task.cancel()
        elif number != signal.SIGHUP:
            os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        loop.add_signal_handler(signal.SIGHUP, stop, signal.SIGHUP)


def _url(listener: socket.socket) -> str:
    """One that a browser on this machine can open."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        return f"http://127.0.0.1:{port} and on every other address of this machine"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
        self.waiting: queue.SimpleQueue[str] = queue.SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        if self.waiting.qsize() < MAX_LINES:
            self.waiting.put(self.format(record) + "\n")

    def write_all(self, descriptor: int) -> None:
        """Past `sys.stdout`: Python could not exit while this thread held its lock."""
        while line := self.waiting.get():
            with suppress(OSError):
                os.write(descriptor, line.encode(errors="replace"))


@contextmanager
def journal() -> Iterator[None]:
    log, lines = logging.getLogger("layershift.service"), _Lines()
    writer = threading.Thread(target=lines.write_all, args=[sys.stdout.fileno()], daemon=True)
    writer.start()
    log.setLevel(logging.INFO)
    log.addHandler(lines)
    try:
        yield
    finally:
        log.removeHandler(lines)
        lines.waiting.put("")
        writer.join(_FLUSH_SECONDS)
