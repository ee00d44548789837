"""A shard in this process: the layers that one lane holds."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from ..core.shard import Units
from ..core.speed import Speed, Timing
from ..core.state import Capacity, State
from ..core.step import Step
from ..kernels.graph import Bundle, parameters_of
from ..kernels.parameters import Parameter
from ..models.model import Model
from .lane import BufferUnits, Lane
from .probe import measure


class LocalShard:
    link = problem = None

    def __init__(self, lane: Lane, model: Model, capacity: Capacity) -> None:
        self.lane, self.device, self.meter = lane, lane.device, lane.meter
        self._model, self._graph, self._capacity = model, model.graph, capacity
        self._numbered = list(model.graph.states)
        self._bundles: dict[frozenset[int], Mapping[Parameter, Any]] = {}  # by their layers
        self._states: dict[State, Any] = {}
        self._recordings: dict[tuple[range, str], Any] = {}  # by layers and `Step.stage`

    @property
    def kernels(self) -> str:
        return self.lane.kernels

    @property
    def fallbacks(self) -> set[str]:
        """The model's operations and tensor types that have no tuned kernel here."""
        return {op.name for op in self._graph.ops if not self.lane.covers(op)}

    def seek(self) -> None:
        """It is never lost."""

    async def receive(self, layer: int) -> None:
        """The file is here."""

    async def load(self, layer: int) -> None:
        capacity = self._capacity
        for users, bundle in self._graph.bundles.items():
            if layer in users and users not in self._bundles:
                self._bundles[users] = await self._load_bundle(bundle, layer)
        for state, users in self._graph.states.items():
            if layer in users and state not in self._states:
                shape = capacity.units(state), state.unit_bytes(capacity.cache_type)
                self._states[state] = await self.lane.allocate(*shape)

    async def prepare(self, layers: range) -> None:
        graph = self._graph
        stages = {"model": graph.stage, "rewind": graph.rewind_stage, "guess": graph.guess_stage}
        # A recording keeps alive what it is given, so it gets only what it uses.
        bundles = (b for users, b in self._bundles.items() if not users.isdisjoint(layers))
        weights = {parameter: loaded for bundle in bundles for parameter, loaded in bundle.items()}
        states = {
            s: b for s, b in self._states.items() if not self._graph.states[s].isdisjoint(layers)
        }
        for name, cut in stages.items():
            if (layers, name) in self._recordings:
                continue
            if stage := await asyncio.to_thread(cut, layers):
                own = {p: weights[p] for op in stage.ops for p in parameters_of(op)}
                recording = await self.lane.record(stage, self._capacity, own, states)
                self._recordings[layers, name] = recording

    async def retain(self, layers: range) -> None:
        users_of = self._graph.states
        spare = [self._recordings.pop(r) for r in list(self._recordings) if r[0] != layers]
        spare += [
            self._bundles.pop(users) for users in list(self._bundles) if users.isdisjoint(layers)
        ]
        spare += [self._states.pop(s) for s in list(self._states) if users_of[s].isdisjoint(layers)]
        await self.lane.retain_experts(layers)
        await self.lane.free(spare)

    def run(self, layers: range, step: Step, carry: Any) -> Awaitable[Any]:
        if step.rewind and (layers, "rewind") in self._recordings:
            rewound = self.run(layers, step.rewind, None)
            return _after(rewound, self.lane.run(self._recordings[layers, "model"], step, carry))
        return self.lane.run(self._recordings[layers, step.stage], step, carry)

    async def read_state(self, wanted: Sequence[Units]) -> Sequence[memoryview]:
        return await self.lane.read(self._buffers(wanted))

    async def write_state(self, wanted: Sequence[Units], data: Sequence[memoryview]) -> None:
        await self.lane.write(self._buffers(wanted), data)

    async def measure(self, most_bytes: int) -> Speed:
        sizes: Counter[str] = Counter()
        for weight in self._model.file.weights.values():
            sizes[weight.type] += weight.nbytes
        return await measure(self.lane, max(sizes, key=sizes.__getitem__), most_bytes)

    def take_timings(self) -> Sequence[Timing]:
        return self.meter.take()

    async def close(self) -> None:
        await self.retain(range(0))
        await self.lane.close()

    async def _load_bundle(self, bundle: Bundle, layer: int) -> Mapping[Parameter, Any]:
        supply = self.lane.supply
        if not (supply and layer in supply.slots and supply.stacks[layer] in bundle):
            return await self.lane.load(bundle, self._model)
        stack = supply.stacks[layer]
        experts = await self.lane.load_experts(layer)  # first, or its error would hold the rest
        rest = await self.lane.load(tuple(p for p in bundle if p != stack), self._model)
        return {**rest, stack: experts}

    def _buffers(self, wanted: Sequence[Units]) -> list[BufferUnits]:
        return [(self._states[self._numbered[state]], units) for state, units in wanted]


async def _after(first: Awaitable[Any], second: Awaitable[Any]) -> Any:
    await first
    return await second
