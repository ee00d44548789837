"""Experts from a store that must read: an expert cache on a GPU, filled at graph breaks.

The host waits for each layer's routing, and reads the misses. So a thread drives such a step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor
from torch.nn import functional

from ....ir.values import Stack
from ....kernels.cpu.runner import count_assignments
from ....kernels.cuda.weights import bind_stack, expert_room, repack
from ....kernels.dequantize import Floats
from ...expert_cache import ExpertCache, Wave
from ...expert_source import ExpertSource
from .. import memory, runtime
from ..memory import Staging, Uploader
from ..runner import GraphBreak, OffloadedStack
from ..runtime import Streams


@dataclass(eq=False)
class _GpuSlot:
    """Room for one expert. Several streams use a slot, so it has an event of its own."""

    data: Tensor
    last_use: runtime.Event  # it may be written once this has passed
    is_being_written: bool = False  # the last use is a write that compute must still wait for


class StoredExperts:
    """Computes one backend's layers whose experts are read from a store. It owns their cache."""

    def __init__(
        self, source: ExpertSource, streams: Streams, tuned: bool, background: Uploader
    ) -> None:
        """Layers arrive through the `background` uploader, so that steps do not queue behind it."""
        self._source, self._streams, self._tuned = source, streams, tuned
        self._cache = ExpertCache(source, partial(_allocate_slots, streams.experts))
        self._background, self._fill = background, partial(_fill_slots, Uploader(streams.experts))

    async def add(self, layer: int, slots: int) -> OffloadedStack:
        await self._streams.run_job(partial(self._add, layer, slots))
        return OffloadedStack(layer)

    async def drop_slots(self, layers: Collection[int]) -> None:
        await self._streams.run_job(lambda: _free(self._cache.drop_slots(layers)))

    async def retain(self, layers: Collection[int]) -> None:
        await self._streams.run_job(lambda: _free(self._cache.retain(layers)))

    def close(self) -> None:
        _free(self._cache.retain(()))
        self._streams.experts.record().synchronize()  # it may be reading the pinned chunks

    def compute(self, call: GraphBreak, tokens: int, staging: Staging) -> Tensor:
        """Run a graph break on the compute stream. It frees what the last left in `staging`.

        Rows after the first `tokens` are padding. They get zeros, and so fetch and count nothing.
        """
        if (padding := len(call.arguments["x"]) - tokens) > 0:
            total = self.compute(_first_tokens(call, tokens), tokens, staging)
            return functional.pad(total, (0, 0, 0, padding))
        layer, routing = call.arguments["stack"].layer, self._download_routing(call, staging)
        counts = count_assignments(routing, self._source.stacks[layer].count)
        self._source.usage.heat[layer, : len(counts)] += counts
        with closing(self._cache.waves(layer, counts, len(routing), self._fill)) as waves:
            sums = (self._run_wave(call, wave, staging) for wave, _ in waves)
            total = next(sums)
            for other in sums:
                total += other
        return total

    def _add(self, layer: int, slots: int) -> None:
        try:
            self._cache.add(layer, slots, partial(_fill_slots, self._background))
        finally:
            self._background.stream.wait(self._streams.experts.record())  # it zeroes the slots

    def _download_routing(self, call: GraphBreak, staging: Staging) -> Floats:
        routing = staging.download(call.arguments["routing"])
        self._streams.compute.record().synchronize()
        routing = routing.copy()
        staging.clear()
        return routing

    def _run_wave(self, call: GraphBreak, wave: Wave[_GpuSlot], staging: Staging) -> Tensor:
        """Run one wave. It has its own address table, so none changes under a queued kernel."""
        stack = call.op.arguments["stack"]
        experts = {slot.data.data_ptr(): slot.data for slot in wave.values()}
        addresses = np.zeros(stack.count, np.int64)
        addresses[list(wave)] = list(experts)
        operand = bind_stack(stack, experts, staging.upload(addresses), self._tuned)
        with _reading_slots(self._streams.compute, wave.values()):
            total = call.kernel(call.arrays, **call.arguments | {"stack": operand})
        assert total is not None
        return total


def _free(slots: list[_GpuSlot]) -> None:
    for last_use in {slot.last_use for slot in slots}:  # a step in flight may still read them
        last_use.synchronize()
    slots.clear()
    runtime.release_cached_memory()


def _first_tokens(call: GraphBreak, count: int) -> GraphBreak:
    names = "tokens", "positions", "chunks", "outputs"
    arrays = replace(call.arrays, **{name: getattr(call.arrays, name)[:count] for name in names})
    rows = {name: call.arguments[name][:count] for name in ("x", "routing")}
    return replace(call, arrays=arrays, arguments=call.arguments | rows)


def _allocate_slots(stream: runtime.Stream, stack: Stack, count: int) -> list[_GpuSlot]:
    if not count:
        return []
    with stream.current():
        rows = memory.allocate(stream, count, expert_room(stack))
        zeroed = stream.record()
        return [_GpuSlot(row, zeroed) for row in rows.unbind()]


def _fill_slots(
    uploader: memory.Uploader, stack: Stack, parts: Sequence[tuple[_GpuSlot, memoryview]]
) -> None:
    """Enqueue uploads into slots. Each expert crosses the bus before it waits for its slot."""
    stream = uploader.stream
    with stream.current():
        for slot, data in parts:
            plain = uploader.upload_bytes(data)
            stream.wait(slot.last_use)
            try:
                repack(stack, plain, slot.data)
            finally:
                slot.last_use, slot.is_being_written = stream.record(), True


@contextmanager
def _reading_slots(compute: runtime.Stream, slots: Collection[_GpuSlot]) -> Iterator[None]:
    """Order the kernels enqueued inside after these slots' writes, and before their next."""
    for slot in slots:
        if slot.is_being_written:
            compute.wait(slot.last_use)
    try:
        yield
    finally:
        read = compute.record()
        for slot in slots:
            slot.last_use, slot.is_being_written = read, False
