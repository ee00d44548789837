"""`/metrics`, for Prometheus. Each group of metrics is a function of the engine's status."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector, CollectorRegistry

from .state import loaded
from .wire import Json

routes = web.RouteTableDef()


def _experts(status: Json) -> Iterator[Metric]:
    if not (experts := status["experts"]):
        return
    for name, key, meaning in (
        ("hits", "hits", "Experts that a step found in the cache."),
        ("misses", "misses", "Experts that a step did not find in the cache."),
        ("reads", "reads", "Experts that the store has read."),
        ("read_bytes", "bytes_read", "Bytes that the store has read."),
    ):
        yield CounterMetricFamily(f"layershift_expert_{name}", meaning, experts[key])
    for name, key, meaning in (
        ("hit_ratio", "hit_rate", "Hits over hits and misses, since the start."),
        ("cache_bytes", "cache_bytes", "The size of the expert cache."),
    ):
        if experts[key] is not None:
            yield GaugeMetricFamily(f"layershift_expert_{name}", meaning, experts[key])
    heat = CounterMetricFamily(
        "layershift_expert_heat", "Tokens routed to an expert.", labels=("layer", "expert")
    )
    for layer, counts in zip(experts["layers"], experts["heat"], strict=True):
        for expert, count in enumerate(counts):
            heat.add_metric((str(layer), str(expert)), count)
    yield heat


GROUPS: tuple[Callable[[Json], Iterable[Metric]], ...] = (_experts,)


@dataclass(eq=False)
class _StatusCollector(Collector):
    status: Json

    def collect(self) -> Iterator[Metric]:
        for group in GROUPS:
            yield from group(self.status)


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    # The status is read on the loop, but a large model's ten thousand lines are written off it.
    # A registry for each scrape keeps those threads, and the apps of one process, apart.
    registry = CollectorRegistry()
    registry.register(_StatusCollector(loaded(request.app).status()))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    body = await asyncio.to_thread(encode, registry)
    return web.Response(body=body, headers={"Content-Type": content_type})
