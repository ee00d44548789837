"""A lane: an ordered queue of work on one device. Shards are written once, against this.

How a lane has spent its time lately.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any, Protocol

from ..core.batch import MAIN, Batch, BatchLoad
from ..core.concurrency import run_blocking
from ..core.devices import Device
from ..core.kv_spec import Capacity, StateSpec
from ..core.protocols import StepTiming
from ..core.weights import WeightReader
from ..ir.graph import Bundle, Stage
from ..ir.passes import Rule
from ..ir.values import Op, Parameter
from ..kernels.dequantize import Floats
from .expert_cache import ExpertSource

# Loaded weights, state buffers and recordings are opaque: only their lane looks inside.
BufferUnits = tuple[Any, Sequence[int]]
_WINDOW_SECONDS = 2.0


class DeviceHiddenStates(Protocol):
    """A carry that is on a device, and may still be being computed. The CPU's is a plain array."""

    def to_host(self) -> Callable[[], Floats]:
        """Start a copy. The result blocks until it has arrived, so call that in a thread."""


async def on_host(result: Any) -> Any:
    """A shard's result as plain data: a `DeviceHiddenStates` is fetched."""
    return await run_blocking(result.to_host()) if hasattr(result, "to_host") else result


class Backend(Protocol):
    """Only `run` is ordered. The rest goes on beside it, so that a move holds up no step."""

    device: Device
    kernels: str  # their name, for people
    meter: StepMeter
    source: ExpertSource | None  # None if no layer takes its experts from a store
    rules: Sequence[Rule]  # they rewrite each stage before `compile` gets it

    def covers(self, op: Op) -> bool:
        """Whether a tuned kernel runs the operation. If not, it runs in torch."""

    async def start(self) -> None: ...

    async def load(self, bundle: Bundle, reader: WeightReader) -> Mapping[Parameter, Any]: ...

    async def load_experts(self, layer: int) -> Any:
        """In place of the stack of a layer that uses the expert store."""

    async def retain_experts(self, layers: range) -> None:
        """Drop what is cached for the others."""

    async def count_heat(self) -> None:
        """Bring `source.usage.heat` up to date."""

    async def allocate(self, units: int, unit_bytes: int) -> Any: ...

    async def compile(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Any],
        states: Mapping[StateSpec, Any],
    ) -> Any: ...

    def execute(self, runner: Any, batch: Batch, hidden: Any) -> Awaitable[Any]:
        """As `Shard.execute`."""

    async def read(self, wanted: Sequence[BufferUnits]) -> Sequence[memoryview]: ...

    async def write(self, wanted: Sequence[BufferUnits], data: Sequence[memoryview]) -> None: ...

    async def free(self, things: list[Any]) -> None:
        """Give their memory back once no queued work uses it. These are the last references."""

    async def close(self) -> None: ...


class StepMeter:
    def __init__(self) -> None:
        self.probed = StepTiming(BatchLoad(), range(0), 0, 0)  # the latest step that was a probe
        self._recent: deque[tuple[float, StepTiming]] = deque(maxlen=4096)  # with when each ended
        self._unread: deque[StepTiming] = deque(maxlen=256)

    def add(
        self, batch: Batch, layers: range, seconds: float, own_seconds: float | None = None
    ) -> None:
        """From any thread, before a step's tokens are handed on. Waiting is not counted."""
        timing = StepTiming(
            BatchLoad.of([batch]), layers, seconds, min(seconds, own_seconds or seconds)
        )
        if batch.is_probe:
            self.probed = timing
        elif batch.stage == MAIN:
            self.note(timing)

    def note(self, timing: StepTiming) -> None:
        """Of a step that has just ended."""
        self._recent.append((time.monotonic(), timing))
        self._unread.append(timing)

    def take(self) -> list[StepTiming]:
        """Those since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def latest(self, count: int) -> list[tuple[float, StepTiming]]:
        """With when each ended, the oldest first."""
        return list(islice(reversed(self._recent.copy()), count))[::-1]

    def busy(self) -> float:
        """The share of the last moments in which a step ran."""
        since = time.monotonic() - _WINDOW_SECONDS
        recent = takewhile(lambda entry: entry[0] > since, reversed(self._recent.copy()))
        spent = sum(min(t.seconds, end - since) for end, t in recent)
        return min(1.0, spent / _WINDOW_SECONDS)

    def layer_ms(self) -> float | None:
        """The median of the latest steps' time per layer."""
        latest = sorted(t.seconds / len(t.layers) for _, t in self.latest(15))
        return 1000 * latest[len(latest) // 2] if latest else None
