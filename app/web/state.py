"""How a route reaches the engine."""

from aiohttp import web

from ..core.errors import UnavailableError
from ..engine import Engine

ENGINE = web.AppKey("engine", Engine)


def loaded(app: web.Application) -> Engine:
    """The engine, or a 503. One whose last step failed is let through: the next may work."""
    engine = app[ENGINE]
    if not engine.ready:
        raise UnavailableError(engine.problem)
    return engine
