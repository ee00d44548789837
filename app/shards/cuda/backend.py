"""A GPU as a lane: a stream that the event loop fills, and never waits for.

The visits to experts that are all on a card. Kernels count them there; no step waits for it.
"""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.batch import Batch
from ...core.concurrency import run_blocking
from ...core.devices import Device
from ...core.errors import EngineError
from ...core.kv_spec import Capacity, StateSpec
from ...core.weights import WeightReader
from ...ir.graph import Bundle, Stage
from ...ir.passes import Rule
from ...ir.values import Op, Parameter
from ...kernels import registry
from ...kernels.cuda.weights import DeviceStack, Operand, bind
from ...kernels.dequantize import Floats
from ..backend import BufferUnits, StepMeter
from ..expert_cache import Counts, ExpertSource
from . import memory, runtime
from .experts import OffloadedExperts
from .graphs import CudaGraphs
from .memory import Staging
from .p2p import CudaHiddenStates, PeerLinks
from .runner import CudaRunner, StoredStack, triton_works, warm_up
from .runtime import Streams, capture_lock
from .step import InFlightBatch

log = logging.getLogger("layershift")


@dataclass(frozen=True)
class _GpuResources:
    streams: Streams
    uploader: memory.Uploader
    graphs: CudaGraphs


class CudaBackend:
    rules: Sequence[Rule] = ()

    def __init__(
        self,
        device: Device,
        links: PeerLinks,
        tuned: bool,
        threads: int = 1,
        source: ExpertSource | None = None,
    ) -> None:
        """`threads` compute the experts that are cheaper on the CPU."""
        self.device, self.meter = device, StepMeter()
        self.kernels = "triton" if tuned else "reference"
        self.source = source
        self._links, self._threads = links, threads
        self._resources: _GpuResources | None = None
        self._stored: OffloadedExperts | None = None  # from when the first layer needs it
        self._heats: dict[CudaRunner, HeatCounter] = {}
        self._order = asyncio.Lock()  # held while a step is enqueued; first come, first served

    @property
    def _tuned(self) -> bool:
        return self.kernels == "triton"

    def covers(self, op: Op) -> bool:
        return self._tuned and registry.has_triton_kernel(op)

    async def start(self) -> None:
        """A card that is full or taken stops nothing until it is given layers."""
        try:
            await self._open()
        except (MemoryError, EngineError) as error:
            log.warning("%s.", error)

    async def load(self, bundle: Bundle, reader: WeightReader) -> Mapping[Parameter, Operand]:
        resources = await self._open()
        return await resources.streams.run_job(
            lambda: bind(bundle, resources.uploader.upload(bundle, reader), self._tuned)
        )

    async def load_experts(self, layer: int) -> StoredStack:
        resources = await self._open()

        def add() -> None:
            assert self.source
            if not self._stored:
                self._stored = OffloadedExperts(
                    self.source, resources.streams, self._tuned, self._threads
                )
            self._stored.add(layer, resources.uploader)

        await resources.streams.run_job(add)
        return StoredStack(layer)

    async def retain_experts(self, layers: Collection[int]) -> None:
        def retain() -> None:
            if self._stored:  # a chore that is ahead of this one may be making it
                self._stored.retain(layers)

        if self._resources and self.source and self.source.slots:
            await self._resources.streams.run_job(retain)

    async def count_heat(self) -> None:
        await self._collect(list(self._heats.values()))

    async def allocate(self, units: int, unit_bytes: int) -> Tensor:
        streams = (await self._open()).streams
        return await streams.run_job(lambda: memory.allocate(streams.background, units, unit_bytes))

    async def compile(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Operand | StoredStack],
        states: Mapping[StateSpec, Tensor],
    ) -> CudaRunner:
        streams = (await self._open()).streams

        def build() -> tuple[CudaRunner, HeatCounter | None]:
            heat = None
            if self.source and resident_stacks(self.source, weights):
                heat = HeatCounter(self.source, weights, streams.background)
            counted = heat.attach(weights) if heat else weights
            # On the stream that will run it: scratch memory and cuBLAS's workspace go by stream.
            warm_up(streams.compute, stage, capacity, counted, self._tuned)
            if heat:
                heat.counts.zero_()  # only now, as the warm-up counted too
            return CudaRunner(stage, capacity, counted, states, self._tuned), heat

        runner, heat = await streams.run_job(build)
        if heat:
            self._heats[runner] = heat
        return runner

    def execute(
        self, runner: CudaRunner, batch: Batch, hidden: CudaHiddenStates | Floats | None
    ) -> Awaitable[Any]:
        assert self._resources, "a recording comes from an open card"
        answer = asyncio.get_running_loop().create_future()
        task = self._resources.streams.detach(
            self._execute(self._resources, runner, batch, hidden, answer)
        )
        task.add_done_callback(partial(_pass_on_failure, answer))
        return answer

    async def read(self, wanted: Sequence[BufferUnits]) -> Sequence[memoryview]:
        streams = (await self._open()).streams
        return await streams.run_job(lambda: memory.read(streams.background, wanted))

    async def write(self, wanted: Sequence[BufferUnits], data: Sequence[memoryview]) -> None:
        streams = (await self._open()).streams
        await streams.run_job(lambda: memory.write(streams.background, wanted, data))

    async def free(self, things: list[Any]) -> None:
        if not (resources := self._resources):
            return

        def free() -> None:
            resources.graphs.forget(things)
            things.clear()
            runtime.release_cached_memory()

        await resources.streams.settle()  # steps hold what they use, so until then nothing would go
        await self._collect([self._heats.pop(r) for r in list(self._heats) if _among(r, things)])
        await resources.streams.run_job(free)

    async def close(self) -> None:
        if resources := self._resources:
            await resources.streams.settle()
            await resources.streams.run_job(resources.graphs.clear)
            if self._stored:
                await resources.streams.run_job(self._close_stored)
            await self.free(list(self._heats))
            resources.streams.stop()
            self._resources = None

    def _close_stored(self) -> None:
        assert self._stored
        self._stored.close()
        self._stored = None

    async def _collect(self, heats: list[HeatCounter]) -> None:
        if self._resources and heats:
            streams = self._resources.streams
            await asyncio.shield(streams.detach(_collect_heat(heats, streams)))

    async def _open(self) -> _GpuResources:
        if not self._resources:
            async with capture_lock().shared(is_job=True):
                self._resources = await run_blocking(self._connect)
        return self._resources

    def _connect(self) -> _GpuResources:
        gpu = self.device.numbers[0]
        try:
            with runtime.translate_errors(gpu):
                self._links.probe()
                trial = runtime.Stream(gpu)
                with trial.current():
                    if self._tuned and not triton_works(trial):
                        self.kernels = "reference"
                streams = Streams(gpu)
                with streams.background.current():
                    return _GpuResources(
                        streams, memory.Uploader(streams.background), CudaGraphs(streams)
                    )
        except RuntimeError as error:
            problem = runtime.first_line(error)
            raise EngineError(f"{self.device} cannot be used: {problem}") from error

    async def _execute(
        self,
        resources: _GpuResources,
        runner: CudaRunner,
        batch: Batch,
        hidden: CudaHiddenStates | Floats | None,
        answer: asyncio.Future[Any],
    ) -> None:
        async with AsyncExitStack() as until_done:
            async with self._order:
                in_flight = InFlightBatch(
                    resources.streams, self._links, self._stored, runner, batch, hidden
                )
                await in_flight.find_graph(resources.graphs)
                await until_done.enter_async_context(capture_lock().shared())
                if runner.breaks:  # an expert's upload may outlast the step
                    until_done.push_async_callback(
                        resources.streams.drain, resources.streams.supplies
                    )
                await in_flight.enqueue()
            if in_flight.handed_on and not answer.done():
                answer.set_result(in_flight.handed_on)
            tokens, seconds = await in_flight.wait()
            self.meter.add(batch, runner.stage.layers, seconds)
            if not answer.done():
                answer.set_result(tokens)


def _among(thing: object, things: list[Any]) -> bool:
    return any(thing is other for other in things)  # `in` would compare tensors


def _pass_on_failure(answer: asyncio.Future[Any], task: asyncio.Task[None]) -> None:
    if task.cancelled():
        answer.cancel()
    elif (error := task.exception()) and not answer.done():
        traceback.clear_frames(error.__traceback__)  # or the error would keep the layers alive
        answer.set_exception(error)


class HeatCounter:
    """One recording's. The card's counts only grow, so reading them races with no kernel."""

    def __init__(
        self, source: ExpertSource, weights: Mapping[Parameter, Any], stream: runtime.Stream
    ) -> None:
        self._usage, self._stacks = source.usage, resident_stacks(source, weights)
        shape = len(self._stacks), source.usage.heat.shape[1]
        self.counts = torch.zeros(shape, dtype=torch.int64, device=stream.device)
        self._added: Counts = np.zeros(shape, np.int64)

    def attach(self, weights: Mapping[Parameter, Any]) -> Mapping[Parameter, Any]:
        rows = zip(self._stacks.values(), self.counts.unbind(), strict=True)
        return {**weights, **{stack: replace(weights[stack], heat=row) for stack, row in rows}}

    def add(self, counts: Counts) -> None:
        counts = np.maximum(counts, self._added)  # two readings may end out of turn
        self._usage.heat[list(self._stacks)] += counts - self._added
        self._added = counts


def resident_stacks(source: ExpertSource, weights: Mapping[Parameter, Any]) -> dict[int, Parameter]:
    stacks = source.stacks.items()
    return {layer: s for layer, s in stacks if isinstance(weights.get(s), DeviceStack)}


async def _collect_heat(heats: Sequence[HeatCounter], streams: Streams) -> None:
    """Add what is new to the usage. It is no chore, as one of those would put off a capture."""
    staging = Staging(streams.outbound.device)
    async with capture_lock().shared():
        with runtime.translate_errors(streams.gpu):
            try:
                with streams.outbound.current():
                    readings = [staging.download(heat.counts) for heat in heats]
            finally:
                await streams.drain(streams.outbound)
        for heat in heats:
            heat.add(readings.pop(0))
        staging.clear()
