"""A lane: an ordered queue of work on one device. Shards are written once, against this."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from ..core.devices import Device
from ..core.state import Capacity, State
from ..core.step import Step
from ..core.weights import WeightReader
from ..kernels.dequantize import Floats
from ..kernels.graph import Bundle, Stage
from ..kernels.parameters import Parameter
from ..kernels.values import Op
from .experts.supply import Supply
from .meter import Meter

# Loaded weights, state buffers and recordings are opaque: only their lane looks inside.
BufferUnits = tuple[Any, Sequence[int]]


class DeviceCarry(Protocol):
    """A carry that is on a device, and may still be being computed. The CPU's is a plain array."""

    def to_host(self) -> Callable[[], Floats]:
        """Start a copy. The result blocks until it has arrived, so call that in a thread."""


async def on_host(result: Any) -> Any:
    """A shard's result as plain data: a `DeviceCarry` is fetched."""
    return await asyncio.to_thread(result.to_host()) if hasattr(result, "to_host") else result


class Lane(Protocol):
    """Only `run` is ordered. The rest goes on beside it, so that a move holds up no step."""

    device: Device
    kernels: str  # their name, for people
    meter: Meter
    supply: Supply | None  # set before anything is loaded, unless the lane is only probed

    def covers(self, op: Op) -> bool:
        """Whether a tuned kernel runs the operation. If not, it runs in torch."""

    async def start(self) -> None: ...

    async def load(self, bundle: Bundle, reader: WeightReader) -> Mapping[Parameter, Any]: ...

    async def load_experts(self, layer: int) -> Any:
        """In place of the stack of a layer that uses the expert store."""

    async def retain_experts(self, layers: range) -> None:
        """Drop what is cached for the others."""

    async def count_heat(self) -> None:
        """Bring `supply.usage.heat` up to date."""

    async def allocate(self, units: int, unit_bytes: int) -> Any: ...

    async def record(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Any],
        states: Mapping[State, Any],
    ) -> Any: ...

    def run(self, recording: Any, step: Step, carry: Any) -> Awaitable[Any]:
        """As `Shard.run`."""

    async def read(self, wanted: Sequence[BufferUnits]) -> Sequence[memoryview]: ...

    async def write(self, wanted: Sequence[BufferUnits], data: Sequence[memoryview]) -> None: ...

    async def free(self, things: list[Any]) -> None:
        """Give their memory back once no queued work uses it. These are the last references."""

    async def close(self) -> None: ...
