"""What the dashboard shows besides the status. None of it is a public interface."""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property
from operator import itemgetter

from . import reports
from .core.state import Slot, State
from .reports import Json
from .runtime import Runtime

_TIMELINE_STEPS = 12


class Telemetry:
    def __init__(self, loaded: Runtime) -> None:
        self._loaded = loaded

    @cached_property
    def kinds(self) -> list[str]:
        """Of each layer, by the first state that it declares: a later one may be a draft's."""
        graph = self._loaded.model.graph
        found: list[list[str]] = [[] for _ in range(graph.layers)]
        for state, users in graph.states.items():
            for layer in users:
                found[layer].append(_kind(state))
        return ["compressed" if "compressed" in own else [*own, "stateless"][0] for own in found]

    @property
    def version(self) -> int:
        return self._loaded.layouts.version

    def status(self) -> Json:
        """Without the experts' heat."""
        return reports.brief_status(self._loaded, self._loaded.pipeline.layout)

    def heat(self) -> list[list[float]]:
        return reports.heat(self._loaded.supply)

    def loads(self) -> list[float]:
        return [round(shard.meter.busy(), 3) for shard in self._loaded.shards]

    def move(self) -> Json:
        """The one under way, and the latest that ended."""
        layouts = self._loaded.layouts
        return {
            "under_way": layouts.under_way and asdict(layouts.under_way),
            "latest": layouts.latest and reports.moved(layouts.latest),
        }

    def timeline(self) -> Json | None:
        """Each shard's latest steps, as [start, length, whether it reads a prompt], in ms."""
        rows = [shard.meter.latest(2 * _TIMELINE_STEPS) for shard in self._loaded.shards]
        ranges = self._loaded.pipeline.layout.ranges
        working = [row for row, layers in zip(rows, ranges, strict=True) if row and layers]
        if not working:
            return None
        end, first = max((row[-_TIMELINE_STEPS:][0] for row in working), key=itemgetter(0))
        since = end - first.seconds
        # A step that has not ended is not known yet, and must not show as a gap.
        ends = [row[-1][0] for row in working if row[-1][0] > since] or [since]
        until = min(ends) if self._loaded.pipeline.load() else max(ends)
        return {
            "ms": _ms(until - since),
            "shards": [
                [
                    [_ms(end - t.seconds - since), _ms(t.seconds), t.load.tokens > t.load.outputs]
                    for end, t in row
                    if end > since and end - t.seconds < until
                ]
                for row in rows
            ],
        }


def _kind(state: State) -> str:
    if isinstance(state, Slot):
        return "recurrent"
    if state.pool.stride > 1:
        return "compressed"
    return "full" if state.pool.keeps_all else "sliding"


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
