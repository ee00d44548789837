"""The CPU as a lane: a thread that leads a team of native ones, on its own cores."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.devices import Device
from ..core.request import Token
from ..core.state import Capacity, State
from ..core.step import Step
from ..core.weights import WeightReader
from ..decoding.sampler import choose
from ..kernels.batch import copies, make_batch
from ..kernels.cpu.calls import Team
from ..kernels.cpu.library import Library
from ..kernels.cpu.memory import allocate
from ..kernels.cpu.operands import Operands
from ..kernels.cpu.recording import Recording
from ..kernels.cpu.weights import Loaded, load_bundle
from ..kernels.dequantize import Bytes, Floats
from ..kernels.graph import Bundle, Stage
from ..kernels.parameters import Parameter
from ..kernels.values import Op
from .experts.on_cpu import CpuExperts
from .experts.supply import Supply
from .lane import BufferUnits, DeviceCarry
from .meter import Meter
from .worker import Worker


class CpuLane:
    def __init__(self, device: Device, threads: int, library: Library | None) -> None:
        """Without a library, the reference kernels run."""
        self.device, self.meter = device, Meter()
        self.kernels = library.instructions if library else "reference"
        self._threads, self._library = threads, library
        self.supply: Supply | None = None
        self._experts: CpuExperts | None = None
        self._team: Team | None = None
        self._steps, self._chores = Worker(f"{device} steps"), Worker(f"{device} chores")

    def covers(self, op: Op) -> bool:
        return bool(self._library and self._library.covers(op))

    async def start(self) -> None:
        def settle() -> None:
            if self.device.numbers and hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, self.device.numbers)  # of this thread alone
            if self._library:
                self._team = Team(self._library, self._threads)

        await self._steps.submit(settle)

    async def load(self, bundle: Bundle, reader: WeightReader) -> Mapping[Parameter, Loaded]:
        return await self._chores.submit(lambda: load_bundle(bundle, reader, self._library))

    async def load_experts(self, layer: int) -> Loaded:
        assert self.supply
        experts = self._experts = self._experts or CpuExperts(self.supply, self._library)
        return await self._chores.submit(lambda: experts.load(layer))

    async def retain_experts(self, layers: range) -> None:
        if experts := self._experts:
            await self._chores.submit(lambda: experts.cache.retain(layers))

    async def count_heat(self) -> None:
        """The kernels count in place."""

    async def allocate(self, units: int, unit_bytes: int) -> Bytes:
        return allocate(units * unit_bytes).reshape(units, unit_bytes)

    async def record(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Loaded],
        states: Mapping[State, Bytes],
    ) -> Recording:
        def record() -> Recording:
            heat = self.supply.heat_rows() if self.supply else {}
            return Recording(stage, Operands(stage, capacity, weights, states, heat), self._team)

        return await self._chores.submit(record)

    def run(
        self, recording: Recording, step: Step, carry: Floats | DeviceCarry | None
    ) -> Awaitable[Any]:
        arriving = carry if carry is None or isinstance(carry, np.ndarray) else carry.to_host()

        def run() -> Floats | list[Token]:
            received = arriving() if callable(arriving) else arriving
            started, own, stage = time.perf_counter(), time.thread_time(), recording.stage
            for buffer, source, target in copies(step, recording.states):
                buffer[target] = buffer[source]
            rows = recording.replay(make_batch(step), received)
            result = list(map(choose, rows, step.picks)) if stage.has_head else rows
            self.meter.add(
                step, stage.layers, time.perf_counter() - started, time.thread_time() - own
            )
            return result

        return self._steps.submit(run)

    async def read(self, wanted: Sequence[BufferUnits]) -> Sequence[memoryview]:
        return await self._chores.submit(
            lambda: [buffer.take(units, axis=0).reshape(-1).data for buffer, units in wanted]
        )

    async def write(self, wanted: Sequence[BufferUnits], data: Sequence[memoryview]) -> None:
        def write() -> None:
            for (buffer, units), part in zip(wanted, data, strict=True):
                buffer[units] = np.frombuffer(part, np.uint8).reshape(len(units), -1)

        await self._chores.submit(write)

    async def free(self, things: list[Any]) -> None:
        await self._chores.submit(things.clear)  # unmapping gigabytes takes a while

    async def close(self) -> None:
        def disband() -> None:
            if self._team:
                self._team.stop()

        stopped = self._steps.submit(disband)
        self._steps.stop()
        self._chores.stop()
        await stopped
