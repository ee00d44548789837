"""How a route reaches the engine."""

from aiohttp import web

from ..engine import Engine
from .errors import UnavailableError

ENGINE = web.AppKey("engine", Engine)


def loaded(app: web.Application) -> Engine:
    """The engine, or a 503. One whose last step failed is let through: the next may work."""
    engine = app[ENGINE]
    if not engine.ready:
        raise UnavailableError(engine.problem)
    return engine
