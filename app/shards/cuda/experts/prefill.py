"""A large step's experts: each crosses the link once, while the layer before it computes.

A layer's routing is not known yet when its upload starts. So the heat predicts which experts will
have few tokens, and those are left to the CPU, which computes whatever is not on the GPU.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from torch import Tensor

from ....ir.values import Op
from ....kernels.cuda.weights import DeviceStack
from ...expert_slots import ABSENT
from .. import runtime
from ..memory import Staging
from ..runtime import Streams
from .costs import MissCosts
from .host_cache import HostExpertCache, Upload

_Interval = tuple[runtime.Event, runtime.Event]


@dataclass
class _Buffer:
    """Slots that are borrowed from the cache. Kernels go by addresses, so they need not adjoin."""

    slots: list[Tensor]
    unread: runtime.Event | None  # it may be written after this; None while a wave has it


@dataclass
class _Wave:
    buffer: _Buffer
    uploads: list[Upload]
    copy: _Interval | None = None  # once its uploads are enqueued


class ExpertStreamer:
    """Streams one step's uncached experts through two buffers. Its calls may block.

    A layer takes one wave if the cache can lend that many slots, and else several.
    """

    def __init__(
        self,
        cache: HostExpertCache,
        streams: Streams,
        costs: MissCosts,
        layers: Mapping[Op, int],
        tokens: int,
        staging: Staging,
    ) -> None:
        """`layers` has the step's `experts` operations, in order. The first uploads start here."""
        self._cache, self._streams, self._costs = cache, streams, costs
        self._layers, self._tokens, self._staging = layers, tokens, staging
        cache.end_promotions(wait=True)
        buffers = self._borrow_buffers()
        cache.publish(staging)
        self._waves = {op: self._cut(op, buffers[self._form(op)]) for op in layers}
        self._queue = deque(wave for own in self._waves.values() for wave in own)
        self._tables = self._upload_tables()
        self._dense: list[_Interval] = []
        self._dense_since: runtime.Event | None = None
        self._upload_ahead()

    def on_gpu(self, op: Op) -> Tensor:
        """The address of each expert that is cached or in any wave. The CPU has the others."""
        if self._dense_since:
            self._dense.append((self._dense_since, self._streams.compute.record(timed=True)))
        return self._cache.bind(self._layers[op], self._tables[op][0]).addresses

    def waves(self, op: Op) -> Iterator[DeviceStack]:
        """Yield operands. The caller enqueues a kernel for each, before it asks for the next."""
        layer, compute, (_, *tables) = self._layers[op], self._streams.compute, self._tables[op]
        if not self._waves[op]:
            yield self._cache.bind(layer)
        for number, (wave, addresses) in enumerate(zip(self._waves[op], tables, strict=True)):
            assert wave.copy
            compute.wait(wave.copy[1])
            yield self._cache.bind(layer, addresses, counts=not number)
            wave.buffer.unread = compute.record()
            self._upload_ahead()

    def end_layer(self) -> None:
        self._dense_since = self._streams.compute.record(timed=True)

    def record_costs(self) -> None:
        """Learn from the step, once it has ended."""
        waves = [wave for own in self._waves.values() for wave in own]
        nbytes = sum(self._cache.nbytes(wave.uploads) for wave in waves)
        self._costs.record_upload(nbytes, _seconds([wave.copy for wave in waves if wave.copy]))
        self._costs.record_dense(self._tokens * len(self._dense), _seconds(self._dense))

    def _form(self, op: Op) -> str:
        return self._cache.source.stacks[self._layers[op]].form

    def _to_upload(self, op: Op) -> list[int]:
        """The uncached experts that are expected to have too many tokens for the CPU."""
        layer, source = self._layers[op], self._cache.source
        stack = source.stacks[layer]
        heat = source.usage.heat[layer, : stack.count] + 1.0
        expected = heat * (self._tokens * op.arguments["routing"].width / 2 / heat.sum())
        misses = np.flatnonzero(self._cache.table.places[layer, : stack.count] == ABSENT)
        misses = misses[expected[misses].argsort(kind="stable")]
        for_cpu = self._costs.for_cpu(expected[misses], stack.expert_bytes, self._tokens)
        return sorted(misses[for_cpu:].tolist())

    def _borrow_buffers(self) -> dict[str, Iterator[_Buffer] | None]:
        """Borrow two buffers for each form of expert, no larger than any layer needs."""
        buffers: dict[str, Iterator[_Buffer] | None] = {}
        unread = self._streams.compute.record()  # earlier steps may read the evicted experts
        for form in dict.fromkeys(map(self._form, self._layers)):
            ops, size, slots = [op for op in self._layers if self._form(op) == form], 0, []
            # An eviction makes more misses, so the need is counted again until it stands.
            while (need := max(len(self._to_upload(op)) for op in ops)) > size:
                size, slots = need, self._cache.borrow(self._layers[ops[0]], 2 * need)
            halves = [_Buffer(half, unread) for half in (slots[::2], slots[1::2]) if half]
            buffers[form] = cycle(halves) if halves else None
        return buffers

    def _cut(self, op: Op, buffers: Iterator[_Buffer] | None) -> list[_Wave]:
        experts, waves = self._to_upload(op), []
        while experts and buffers:
            pairs = zip(experts, (buffer := next(buffers)).slots, strict=False)
            waves.append(_Wave(buffer, [Upload(self._layers[op], *pair) for pair in pairs]))
            experts = experts[len(buffer.slots) :]
        return waves

    def _upload_tables(self) -> dict[Op, tuple[Tensor, ...]]:
        """Each operation's rows of addresses: all that the GPU computes, and then each wave's."""
        tables = []
        for op, waves in self._waves.items():
            cached = self._cache.addresses[self._layers[op]]
            rows = np.zeros((1 + len(waves), len(cached)), np.int64)
            rows[:2] = cached  # the hits go with the first wave
            for row, wave in enumerate(waves, 1):
                experts = [upload.expert for upload in wave.uploads]
                addresses = [upload.slot.data_ptr() for upload in wave.uploads]
                rows[0, experts] = rows[row, experts] = addresses
            tables.append(rows)
        parts = self._staging.upload(np.concatenate(tables)).split([len(rows) for rows in tables])
        return {op: part.unbind() for op, part in zip(self._waves, parts, strict=True)}

    def _upload_ahead(self) -> None:
        """Enqueue the next waves' uploads, as far as their buffers' last readers are enqueued."""
        stream = self._streams.experts
        while self._queue and (unread := self._queue[0].buffer.unread):
            wave = self._queue.popleft()
            with stream.current():
                stream.wait(unread)
                started = stream.record(timed=True)
                self._cache.upload(wave.uploads, self._staging)
            wave.buffer.unread, wave.copy = None, (started, stream.record(timed=True))


def _seconds(intervals: list[_Interval]) -> float:
    return float(sum(start.elapsed_time(end) for start, end in intervals)) / 1000
