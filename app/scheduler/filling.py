"""Loading layers onto shards, and waiting for a shard only while that is of use."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..core.errors import ShardLostError
from ..core.layout import Layout
from ..core.shard import Shard

T = TypeVar("T")

_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class Patience:
    """Work that needs several shards is in vain as soon as any of them is lost."""

    needed: Sequence[Shard]
    seconds: float | None  # for one call

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        async with asyncio.timeout(self.seconds):
            return await self._unless_lost(work)

    async def load(self, shard: Shard, layer: int) -> None:
        await self._unless_lost(shard.receive(layer))  # a slow link is no silence
        await self.call(shard.load(layer))

    async def _unless_lost(self, work: Coroutine[Any, Any, T]) -> T:
        if not any(shard.link for shard in self.needed):
            return await work
        task = asyncio.create_task(work)
        try:
            while not (problem := next((s.problem for s in self.needed if s.problem), None)):
                if (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
                    return task.result()
            raise ShardLostError(problem)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


async def fill(
    shards: Sequence[Shard],
    layout: Layout,
    on_loaded: Callable[[int, int], None] = lambda shard, layer: None,
    timeout: float | None = None,
) -> None:
    """Shards that serve nothing meanwhile, all at once. A failure is raised when all have ended."""
    used = {index: layers for index, layers in enumerate(layout.ranges) if layers}
    patience = Patience([shards[index] for index in used], timeout)

    async def fill_one(index: int) -> None:
        for layer in used[index]:
            await patience.load(shards[index], layer)
            on_loaded(index, layer)
        await patience.call(shards[index].prepare(used[index]))

    for failure in await asyncio.gather(*map(fill_one, used), return_exceptions=True):
        if failure:
            raise failure
