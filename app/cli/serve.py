"""`layershift serve`: start the web server, load the model, and drain when cancelled."""

import asyncio
import gc
import ipaddress
import secrets
import socket
from contextlib import AsyncExitStack

from ..core.config import Settings
from ..core.layout import describe_layers
from ..engine import Engine
from ..web.app import serving
from ..web.auth import Access, Keys
from ..web.limits import access_log
from .args import ServerConfig
from .terminal import Terminal, describe_context, describe_draft, describe_tiers


async def run(
    model: str | None,
    settings: Settings,
    config: ServerConfig,
    listener: socket.socket,
    terminal: Terminal,
) -> None:
    loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    admin_key = config.admin_key
    if (config.allowed_hosts or not loopback) and not (admin_key or config.api_keys):
        admin_key = secrets.token_urlsafe(24).replace("-", "x")  # so it never reads as a flag
        terminal.say(f"Admin key: {admin_key}")
        terminal.say("Anyone who reaches this port can generate. --api-key stops that.")
    access = Access(
        loopback=loopback,
        name=config.host,
        origins=config.origins,
        hosts=config.allowed_hosts,
        keys=Keys(config.api_keys, admin_key),
        shares_cache=config.shares_cache,
    )
    engine = Engine(model, settings, terminal.progress)
    async with AsyncExitStack() as stack:
        stack.enter_context(access_log())
        limiter = await stack.enter_async_context(
            serving(engine, listener, access, config.max_queue)
        )
        try:
            terminal.say(f"Listening on port {listener.getsockname()[1]}; loading the model")
            await engine.start()
            gc.freeze()  # later collections skip all that is loaded, and so stay short
            terminal.clear_bars()
            status = engine.status()
            for shard in status["shards"]:
                layers = describe_layers(shard["start"], shard["end"])
                terminal.say(f"  {shard['label']}: {layers}")
            if status["draft"]:
                terminal.say(describe_draft(status["draft"]))
            terminal.say(describe_context(status, settings))
            budgets = (status["snapshots"][tier]["budget_bytes"] for tier in ("memory", "disk"))
            terminal.say(describe_tiers(settings, *budgets))
            terminal.say(f"Serving {engine.name} at {_url(listener)}")
            await asyncio.Event().wait()
        finally:
            await limiter.drain(config.drain_seconds)
            await engine.close()  # before the sockets, so that late replies can say why


def _url(listener: socket.socket) -> str:
    """The server's URL, in a form that a browser on this machine can open."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        return f"http://127.0.0.1:{port} and on every other address of this machine"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
