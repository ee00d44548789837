"""A shard in this process: the layers that one backend holds."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..core.batch import MAIN, ROLLBACK, Batch
from ..core.concurrency import Tasks, run_blocking
from ..core.devices import DeviceSpeed
from ..core.errors import LayershiftError, ShardLostError
from ..core.kv_spec import Capacity, KVPool, PageMoves, StateSpec
from ..core.protocols import StepTiming, Units
from ..ir.graph import Bundle, parameters_of
from ..ir.values import Parameter
from ..models.loader import Model
from .backend import Backend, BufferUnits
from .probe import measure


class LocalShard:
    """Implements `Shard` on a backend. It owns its layers' weights, state and compiled stages."""

    link = problem = None

    def __init__(self, backend: Backend, model: Model, capacity: Capacity) -> None:
        self.backend, self.device, self.meter = backend, backend.device, backend.meter
        self._model, self._graph, self._capacity = model, model.graph, capacity
        self._state_specs = list(model.graph.states)
        self._bundles: dict[frozenset[int], Mapping[Parameter, Any]] = {}  # by their layers
        self._states: dict[StateSpec, Any] = {}
        self._runners: dict[tuple[range, str], Any] = {}  # by layers and `Batch.stage`
        self._expert_slots = dict(backend.source.slots) if backend.source else {}  # by layer
        self._cached: dict[int, int] = {}  # the slots that each loaded layer has now
        self._kv_changes = Tasks()  # they run to their end, even if the caller gives up

    @property
    def kernels(self) -> str:
        return self.backend.kernels

    @property
    def fallbacks(self) -> set[str]:
        """The model's operations that have no tuned kernel here, or one that has failed."""
        ops = *self._graph.ops, *self._graph.side_ops
        missing = {op.name for op in ops if not self.backend.covers(op)}
        return missing.union(self.backend.fallbacks)

    @property
    def progress(self) -> int:
        return self.backend.progress

    def reconnect(self) -> None:
        """Do nothing, since a local shard is never lost."""

    async def receive(self, layer: int) -> None:
        """Do nothing, since the model's file is on this machine."""

    async def load(self, layer: int) -> None:
        await self._kv_changes.wait()
        capacity = self._capacity
        for users, bundle in self._graph.bundles.items():
            if layer in users and users not in self._bundles:
                self._bundles[users] = await self._load_bundle(bundle, layer)
        for state, users in self._graph.states.items():
            if layer in users and state not in self._states:
                shape = capacity.units(state), state.unit_bytes(capacity.cache_type)
                self._states[state] = await self.backend.allocate(*shape)

    async def prepare(self, layers: range) -> None:
        await self._kv_changes.wait()
        # A runner keeps alive what it is given, so it gets only what it uses.
        bundles = (b for users, b in self._bundles.items() if not users.isdisjoint(layers))
        weights = {parameter: loaded for bundle in bundles for parameter, loaded in bundle.items()}
        states = {
            s: b for s, b in self._states.items() if not self._graph.states[s].isdisjoint(layers)
        }
        for name, stage in (await run_blocking(self._graph.stages, layers)).items():
            if (layers, name) not in self._runners:
                own = {p: weights[p] for op in stage.ops for p in parameters_of(op)}
                runner = await self.backend.compile(stage, self._capacity, own, states)
                self._runners[layers, name] = runner

    async def retain(self, layers: range) -> None:
        await self._kv_changes.wait()
        users_of = self._graph.states
        unused = [self._runners.pop(r) for r in list(self._runners) if r[0] != layers]
        unused += [self._bundles.pop(b) for b in list(self._bundles) if b.isdisjoint(layers)]
        unused += [
            self._states.pop(s) for s in list(self._states) if users_of[s].isdisjoint(layers)
        ]
        self._cached = {layer: n for layer, n in self._cached.items() if layer in layers}
        await self.backend.retain_experts(layers)
        await self.backend.free(unused)

    async def set_expert_slots(self, slots: Mapping[int, int]) -> None:
        self._expert_slots |= slots
        changed = [layer for layer, n in self._cached.items() if n != self._expert_slots[layer]]
        # Those that shrink go first. Half of the layers at a time, so that the rest keeps serving.
        changed.sort(key=lambda layer: self._expert_slots[layer] - self._cached[layer])
        for half in filter(None, (changed[: len(changed) // 2], changed[len(changed) // 2 :])):
            self._cached |= dict.fromkeys(half, 0)
            await self.backend.drop_expert_slots(half)
            for layer in half:
                await self._load_experts(layer)

    def execute(self, layers: range, batch: Batch, hidden: Any) -> Awaitable[Any]:
        if batch.rollback and (layers, ROLLBACK) in self._runners:
            rollback = self.backend.execute(self._runners[layers, ROLLBACK], batch.rollback, None)
            main = self.backend.execute(self._runners[layers, MAIN], batch, hidden)
            return _after(rollback, main)
        return self.backend.execute(self._runners[layers, batch.stage], batch, hidden)

    async def read_state(self, wanted: Sequence[Units]) -> Sequence[memoryview]:
        return await self.backend.read(await self._buffers(wanted))

    async def write_state(self, wanted: Sequence[Units], data: Sequence[memoryview]) -> None:
        await self.backend.write(await self._buffers(wanted), data)

    async def copy_pages(self, moves: PageMoves) -> None:
        await self._kv_changes.wait()
        wanted = [(own, moves[s.pool]) for s, own in self._states.items() if moves.get(s.pool)]
        if wanted:
            await asyncio.shield(self._kv_changes.spawn(self.backend.copy(wanted)))

    async def resize_kv(self, capacity: Capacity, used: Mapping[KVPool, int]) -> None:
        async def resize() -> None:
            try:
                await self.backend.resize(self._states, [*self._runners.values()], capacity, used)
            except ShardLostError:  # a buffer is gone, which `load` and `prepare` make good
                await self.backend.free([self._runners.pop(r) for r in list(self._runners)])
                raise

        await self._kv_changes.wait()
        self._capacity = capacity
        if self._states:
            await asyncio.shield(self._kv_changes.spawn(resize()))

    async def measure(self, max_bytes: int) -> DeviceSpeed:
        sizes: Counter[str] = Counter()
        for weight in self._model.file.weights.values():
            sizes[weight.type] += weight.nbytes
        return await measure(self.backend, max(sizes, key=sizes.__getitem__), max_bytes)

    def take_timings(self) -> Sequence[StepTiming]:
        return self.meter.take()

    async def close(self) -> None:
        await self.retain(range(0))
        await self.backend.close()

    async def _load_bundle(self, bundle: Bundle, layer: int) -> Mapping[Parameter, Any]:
        source = self.backend.source
        if not (source and layer in source.slots and source.stacks[layer] in bundle):
            return await self.backend.load(bundle, self._model)
        stack = source.stacks[layer]
        experts = await self._load_experts(layer)  # first, or its error would pin `rest`
        rest = await self.backend.load(tuple(p for p in bundle if p != stack), self._model)
        return {**rest, stack: experts}

    async def _load_experts(self, layer: int) -> Any:
        experts = await self.backend.load_experts(layer, count := self._expert_slots[layer])
        self._cached[layer] = count
        return experts

    async def _buffers(self, wanted: Sequence[Units]) -> list[BufferUnits]:
        await self._kv_changes.wait()
        return [(self._states[self._state_specs[state]], units) for state, units in wanted]


async def count_heat(shards: Iterable[LocalShard]) -> None:
    """Bring the experts' heat up to date. A GPU's failure is left for its next batch to report."""
    for shard in shards:
        with suppress(LayershiftError, MemoryError):
            await shard.backend.count_heat()


async def _after(first: Awaitable[Any], second: Awaitable[Any]) -> Any:
    await first
    return await second
