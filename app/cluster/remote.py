"""A shard on a node, as the scheduler sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.errors import ShardLostError
from ..core.shard import Units
from ..core.speed import Link, Speed, Timing
from ..core.state import Capacity
from ..core.step import Step
from ..kernels.graph import Graph
from ..shards.lane import on_host
from ..shards.meter import Meter

if TYPE_CHECKING:
    from .node import Node


class RemoteShard:
    def __init__(self, node: Node, index: int, graph: Graph, capacity: Capacity) -> None:
        """`index` counts the node's own shards."""
        self.device, self.meter = node.devices[index], Meter()
        self._node, self._index, self._carry_bytes = node, index, graph.carry_bytes
        self._unit_bytes = [state.unit_bytes(capacity.cache_type) for state in graph.states]
        self._sending = asyncio.Lock()  # first come, first served
        self._latest: asyncio.Task[Any] | None = None

    @property
    def kernels(self) -> str:
        return self._node.started.kernels[self._index]

    @property
    def fallbacks(self) -> set[str]:
        return self._node.started.fallbacks[self._index]

    @property
    def link(self) -> Link:
        return self._node.link.read()

    @property
    def problem(self) -> str | None:
        return self._node.problem

    def seek(self) -> None:
        self._node.seek()

    async def receive(self, layer: int) -> None:
        await self._node.courier.send(layer)

    async def load(self, layer: int) -> None:
        await self._call("change", "load", layer)

    async def prepare(self, layers: range) -> None:
        await self._call("change", "prepare", layers)

    async def retain(self, layers: range) -> None:
        with suppress(ShardLostError):  # then it holds nothing
            await self._call("change", "retain", layers)

    def run(self, layers: range, step: Step, carry: Any) -> Awaitable[Any]:
        self._latest = asyncio.create_task(self._run(layers, step, carry, self._latest))
        return self._latest

    async def read_state(self, wanted: Sequence[Units]) -> Sequence[memoryview]:
        nbytes = sum(self._unit_bytes[state] * len(units) for state, units in wanted)
        return [part.data for part in await self._call("read_state", wanted, answer_bytes=nbytes)]

    async def write_state(self, wanted: Sequence[Units], data: Sequence[memoryview]) -> None:
        await self._call("write_state", wanted, [np.frombuffer(part, np.uint8) for part in data])

    async def measure(self, most_bytes: int) -> Speed:
        speed: Speed = await self._call("change", "measure", most_bytes)
        return speed

    def take_timings(self) -> Sequence[Timing]:
        return self.meter.take()

    async def _run(
        self, layers: range, step: Step, carry: Any, previous: asyncio.Task[Any] | None
    ) -> Any:
        nbytes = step.token_count * self._carry_bytes[layers.stop]
        try:
            async with self._sending:
                carry = await on_host(carry)
                answer = self._call("run", layers, step, carry, answer_bytes=nbytes, in_order=True)
            result, timings = await answer
        finally:
            if previous and not previous.done():  # answers may overtake each other
                await asyncio.wait([previous])
        if self.problem:  # the answer to an earlier step may be missing
            raise ShardLostError(self.problem)
        for timing in timings:
            self.meter.note(timing)
        return result

    def _call(self, name: str, *arguments: object, **options: Any) -> Awaitable[Any]:
        return self._node.connection.call(name, self._index, *arguments, **options)
