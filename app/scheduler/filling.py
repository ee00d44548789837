"""Loading a layout onto shards that serve nothing meanwhile."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from ..core.layout import Layout
from ..core.shard import Shard


async def fill(
    shards: Sequence[Shard],
    layout: Layout,
    on_loaded: Callable[[int, int], None] = lambda shard, layer: None,
    timeout: float | None = None,
) -> None:
    """All at once. `timeout` is for each layer. A failure is raised when all have ended."""

    async def fill_one(index: int, layers: range) -> None:
        for layer in layers:
            async with asyncio.timeout(timeout):
                await shards[index].load(layer)
            on_loaded(index, layer)
        async with asyncio.timeout(timeout):
            await shards[index].prepare(layers)

    fills = (fill_one(index, layers) for index, layers in enumerate(layout.ranges) if layers)
    for failure in await asyncio.gather(*fills, return_exceptions=True):
        if failure:
            raise failure
