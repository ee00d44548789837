"""The page and its files. They are small, so they are read once and served from memory."""

from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath

import jinja2
from aiohttp import web

from .commands import COMMANDS
from .info import VERSION

BASE_SHEET = "page.css"  # the others build on it
CONTENT_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # an upgrade must not meet yesterday's scripts
}


def routes() -> list[web.RouteDef]:
    page = _route("/", _render_page().encode(), "text/html")
    return [page, *_static(resources.files("layershift.static"), "/static")]


def _render_page() -> str:
    folder = resources.files("layershift.templates")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    names = (entry.name for entry in resources.files("layershift.static").iterdir())
    sheets = sorted({name for name in names if name.endswith(".css")} - {BASE_SHEET})
    page = environment.get_template("dashboard.html")
    return page.render(version=VERSION, commands=COMMANDS, sheets=[BASE_SHEET, *sheets])


def _static(folder: Traversable, url: str) -> Iterator[web.RouteDef]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _static(entry, f"{url}/{entry.name}")
        elif content_type := CONTENT_TYPES.get(PurePath(entry.name).suffix):
            yield _route(f"{url}/{entry.name}", entry.read_bytes(), content_type)


def _route(url: str, body: bytes, content_type: str) -> web.RouteDef:
    async def send(request: web.Request) -> web.Response:
        """The dashboard."""
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=HEADERS)

    return web.get(url, send)
