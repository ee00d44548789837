"""What `/ws/status` sends. Sockets wake on the same ticks, so each part is worked out once."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web

from ..engine import Engine
from .history import History, Sample
from .traffic import Traffic
from .wire import Json

TICK_SECONDS = 0.25


class Feed:
    def __init__(self, engine: Engine, traffic: Traffic) -> None:
        self._engine, self._traffic = engine, traffic
        self.history = History(engine, traffic.meters)
        self._parts: dict[str, tuple[int, Any]] = {}  # with the tick of each
        self._version = 0

    async def statuses(self) -> AsyncIterator[Json]:
        """The documented frames: the whole status, when it changes."""
        sent = None
        async for tick in _ticks():
            status = self._part("status", self._engine.status, tick) if self._engine.ready else {}
            if problem := self._engine.problem:
                status = status | {"problem": problem}
            if status != sent:
                yield (sent := status)

    async def changes(self) -> AsyncIterator[Json]:
        """The dashboard's frames: the fields that have changed, and the charts' new samples."""
        sent: Json = {}
        latest: Sample | None = None
        async for tick in _ticks():
            view = self._view(tick)
            frame = {k: v for k, v in view.items() if k not in sent or _differs(v, sent[k])}
            sent = view
            if fresh := self.history.since(latest):
                frame["fresh"], latest = fresh, fresh[-1]
            if frame:
                yield frame

    def _view(self, tick: int) -> Json:
        engine = self._engine
        view: Json = {"problem": engine.problem, "draining": self._traffic.is_draining}
        if not (live := engine._telemetry):
            return view | {"progress": engine._loading}
        if live.version != self._version:  # no part may still tell of the old layout
            self._parts, self._version = {}, live.version
        return view | {
            **self._part("brief", live.status, tick, every=2),
            "kinds": live.kinds,
            "move": self._part("move", live.move, tick),
            "decisions": self._part("balancer", engine.balancer, tick, every=4)["decisions"],
            "timeline": self._part("timeline", live.timeline, tick, every=4),
            "heat": self._part("heat", live.heat, tick, every=8),
        }

    def _part(self, name: str, make: Callable[[], Any], tick: int, every: int = 1) -> Any:
        if name not in self._parts or tick >= self._parts[name][0] + every:
            self._parts[name] = tick, make()
        return self._parts[name][1]


def _differs(a: object, b: object) -> bool:
    return a is not b and a != b


async def _ticks() -> AsyncIterator[int]:
    while True:
        yield (tick := round(time.monotonic() / TICK_SECONDS))
        await asyncio.sleep((tick + 1) * TICK_SECONDS - time.monotonic())


FEED = web.AppKey("feed", Feed)
