"""A GPU as a lane: a stream that the event loop fills, and never waits for."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ...core.devices import Device
from ...core.errors import EngineError
from ...core.state import Capacity, State
from ...core.step import Step
from ...core.weights import WeightReader
from ...kernels.cuda import table
from ...kernels.cuda.weights import Operand, bind
from ...kernels.dequantize import Floats
from ...kernels.graph import Bundle, Stage
from ...kernels.parameters import Parameter
from ...kernels.values import Op
from ..experts.supply import Supply
from ..lane import BufferUnits
from ..meter import Meter
from ..worker import in_thread
from . import driver, faults, memory
from .carry import CudaCarry
from .flight import Flight
from .gate import gate
from .graphs import Graphs
from .heat import Heat, collect, resident_stacks
from .links import Links
from .recording import Recording, StoredStack
from .stored import StoredExperts
from .streams import Streams
from .warm_up import triton_works, warm_up

log = logging.getLogger("layershift")


@dataclass(frozen=True)
class _Card:
    streams: Streams
    uploader: memory.Uploader
    graphs: Graphs


class CudaLane:
    def __init__(self, device: Device, links: Links, tuned: bool, threads: int = 1) -> None:
        """`threads` compute the experts that are cheaper on the CPU."""
        self.device, self.meter = device, Meter()
        self.kernels = "triton" if tuned else "reference"
        self.supply: Supply | None = None
        self._links, self._threads = links, threads
        self._card: _Card | None = None
        self._stored: StoredExperts | None = None  # from when the first layer needs it
        self._heats: dict[Recording, Heat] = {}
        self._order = asyncio.Lock()  # held while a step is enqueued; first come, first served

    @property
    def _tuned(self) -> bool:
        return self.kernels == "triton"

    def covers(self, op: Op) -> bool:
        return self._tuned and table.covers(op)

    async def start(self) -> None:
        """A card that is full or taken stops nothing until it is given layers."""
        try:
            await self._open()
        except (MemoryError, EngineError) as error:
            log.warning("%s.", error)

    async def load(self, bundle: Bundle, reader: WeightReader) -> Mapping[Parameter, Operand]:
        card = await self._open()
        return await card.streams.chore(
            lambda: bind(bundle, card.uploader.upload(bundle, reader), self._tuned)
        )

    async def load_experts(self, layer: int) -> StoredStack:
        card = await self._open()

        def add() -> None:
            assert self.supply
            if not self._stored:
                self._stored = StoredExperts(self.supply, card.streams, self._tuned, self._threads)
            self._stored.add(layer, card.uploader)

        await card.streams.chore(add)
        return StoredStack(layer)

    async def retain_experts(self, layers: Collection[int]) -> None:
        def retain() -> None:
            if self._stored:  # a chore that is ahead of this one may be making it
                self._stored.retain(layers)

        if self._card and self.supply and self.supply.slots:
            await self._card.streams.chore(retain)

    async def count_heat(self) -> None:
        await self._collect(list(self._heats.values()))

    async def allocate(self, units: int, unit_bytes: int) -> Tensor:
        streams = (await self._open()).streams
        return await streams.chore(lambda: memory.allocate(streams.chores, units, unit_bytes))

    async def record(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Operand | StoredStack],
        states: Mapping[State, Tensor],
    ) -> Recording:
        streams = (await self._open()).streams

        def record() -> tuple[Recording, Heat | None]:
            heat = None
            if self.supply and resident_stacks(self.supply, weights):
                heat = Heat(self.supply, weights, streams.chores)
            counted = heat.attach(weights) if heat else weights
            # On the stream that will run it: scratch memory and cuBLAS's workspace go by stream.
            warm_up(streams.compute, stage, capacity, counted, self._tuned)
            if heat:
                heat.counts.zero_()  # only now, as the warm-up counted too
            return Recording(stage, capacity, counted, states, self._tuned), heat

        recording, heat = await streams.chore(record)
        if heat:
            self._heats[recording] = heat
        return recording

    def run(
        self, recording: Recording, step: Step, carry: CudaCarry | Floats | None
    ) -> Awaitable[Any]:
        assert self._card, "a recording comes from an open card"
        answer = asyncio.get_running_loop().create_future()
        flying = self._card.streams.detach(self._fly(self._card, recording, step, carry, answer))
        flying.add_done_callback(partial(_pass_on_failure, answer))
        return answer

    async def read(self, wanted: Sequence[BufferUnits]) -> Sequence[memoryview]:
        streams = (await self._open()).streams
        return await streams.chore(lambda: memory.read(streams.chores, wanted))

    async def write(self, wanted: Sequence[BufferUnits], data: Sequence[memoryview]) -> None:
        streams = (await self._open()).streams
        await streams.chore(lambda: memory.write(streams.chores, wanted, data))

    async def free(self, things: list[Any]) -> None:
        if not (card := self._card):
            return

        def free() -> None:
            card.graphs.forget(things)
            things.clear()
            driver.release_cached_memory()

        await card.streams.settle()  # steps hold what they use, so until then nothing would go
        await self._collect([self._heats.pop(r) for r in list(self._heats) if _among(r, things)])
        await card.streams.chore(free)

    async def close(self) -> None:
        if card := self._card:
            await card.streams.settle()
            await card.streams.chore(card.graphs.clear)
            if self._stored:
                await card.streams.chore(self._close_stored)
            await self.free(list(self._heats))
            card.streams.stop()
            self._card = None

    def _close_stored(self) -> None:
        assert self._stored
        self._stored.close()
        self._stored = None

    async def _collect(self, heats: list[Heat]) -> None:
        if self._card and heats:
            streams = self._card.streams
            await asyncio.shield(streams.detach(collect(heats, streams)))

    async def _open(self) -> _Card:
        if not self._card:
            async with gate().shared(chore=True):
                self._card = await in_thread(self._connect)
        return self._card

    def _connect(self) -> _Card:
        gpu = self.device.numbers[0]
        try:
            with faults.translated(gpu):
                self._links.probe()
                trial = driver.Stream(gpu)
                with trial.current():
                    if self._tuned and not triton_works(trial):
                        self.kernels = "reference"
                streams = Streams(gpu)
                with streams.chores.current():
                    return _Card(streams, memory.Uploader(streams.chores), Graphs(streams))
        except RuntimeError as error:
            problem = faults.first_line(error)
            raise EngineError(f"{self.device} cannot be used: {problem}") from error

    async def _fly(
        self,
        card: _Card,
        recording: Recording,
        step: Step,
        carry: CudaCarry | Floats | None,
        answer: asyncio.Future[Any],
    ) -> None:
        async with AsyncExitStack() as until_landed:
            async with self._order:
                flight = Flight(card.streams, self._links, self._stored, recording, step, carry)
                await flight.find_graph(card.graphs)
                await until_landed.enter_async_context(gate().shared())
                if recording.breaks:  # an expert's upload may outlast the step
                    until_landed.push_async_callback(card.streams.drain, card.streams.supplies)
                await flight.enqueue()
            if flight.handed_on and not answer.done():
                answer.set_result(flight.handed_on)
            tokens, seconds = await flight.land()
            self.meter.add(step, recording.stage.layers, seconds)
            if not answer.done():
                answer.set_result(tokens)


def _among(thing: object, things: list[Any]) -> bool:
    return any(thing is other for other in things)  # `in` would compare tensors


def _pass_on_failure(answer: asyncio.Future[Any], flying: asyncio.Task[None]) -> None:
    if flying.cancelled():
        answer.cancel()
    elif (error := flying.exception()) and not answer.done():
        traceback.clear_frames(error.__traceback__)  # or the error would keep the layers alive
        answer.set_exception(error)
