"""A large step's experts: each crosses the link once, while the layer before it computes.

A layer's routing is not known yet when its upload starts. So the prompt's last step predicts which
experts will have few tokens. Those are left to the CPU, which computes whatever the GPU lacks.
"""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, product

import numpy as np
import torch
from torch import Tensor

from ....ir.values import Op
from ....kernels.cuda.weights import DeviceStack, expert_room
from ...expert_slots import ABSENT
from ...expert_source import Counts
from .. import runtime
from ..memory import Staging
from ..runtime import Streams
from .costs import SplitCosts
from .host_cache import HostExpertCache, Upload

_TRUST = 0.75  # the share of a step's routing that is taken to repeat that of the step before

_Interval = tuple[runtime.Event, runtime.Event]


class _Buffer:
    """Memory that is borrowed from the cache. Kernels go by addresses, so it may be in pieces."""

    def __init__(self, unread: runtime.Event) -> None:
        self.unread: runtime.Event | None = unread  # writes wait for it; None while a wave has it
        self.nbytes = 0
        self._pieces: list[tuple[Tensor, int]] = []  # each one's first slot, and its bytes

    def extend(self, slot: Tensor) -> None:
        self.nbytes += len(slot)
        if self._pieces and _adjoins(*self._pieces[-1], slot):
            self._pieces[-1] = self._pieces[-1][0], self._pieces[-1][1] + len(slot)
        else:
            self._pieces.append((slot, len(slot)))

    def capacity(self, room: int) -> int:
        return sum(nbytes // room for _, nbytes in self._pieces)

    def slots(self, room: int) -> list[Tensor]:
        """Cut it into slots of `room` bytes."""
        pieces = (first.as_strided((n // room, room), (room, 1)) for first, n in self._pieces)
        return [slot for piece in pieces for slot in piece.unbind()]


@dataclass
class _Wave:
    buffer: _Buffer
    uploads: list[Upload]
    copy: _Interval | None = None  # once its uploads are enqueued


class PrefillStreamer:
    """Streams one step's uncached experts through two buffers. Its calls may block.

    A layer takes one wave if the cache can lend that much, and else several.
    """

    def __init__(
        self,
        cache: HostExpertCache,
        streams: Streams,
        costs: SplitCosts,
        layers: Mapping[Op, int],
        tokens: int,
        last_routed: Counts | None,
        staging: Staging,
    ) -> None:
        """`layers` has the step's `experts` operations, in order. `last_routed` has the counts of
        an earlier step of the same prompt, if there was one."""
        self._cache, self._streams, self._costs = cache, streams, costs
        self._layers, self._tokens, self._staging = layers, tokens, staging
        self._last_routed = last_routed
        self._rooms = {op: expert_room(op.arguments["stack"]) for op in layers}
        cache.end_promotions(wait=True)
        buffers = self._borrow_buffers()
        cache.publish(staging)
        self._waves = self._cut_into_waves(buffers)
        self._queue = deque(wave for own in self._waves.values() for wave in own)
        self._tables = self._upload_tables()
        self._dense: list[_Interval] = []
        self._dense_since: runtime.Event | None = None

    def upload_ahead(self) -> None:
        """Enqueue the next waves' uploads, as far as their buffers' last readers are enqueued."""
        stream = self._streams.experts
        while self._queue and (unread := self._queue[0].buffer.unread):
            wave = self._queue.popleft()
            with stream.current():
                stream.wait(unread)
                started = stream.record(timed=True)
                self._cache.upload(wave.uploads, self._staging)
            wave.buffer.unread, wave.copy = None, (started, stream.record(timed=True))

    def on_gpu(self, op: Op) -> Tensor:
        """The address of each expert that is cached or in any wave. The CPU has the others."""
        if self._dense_since:
            self._dense.append((self._dense_since, self._streams.compute.record(timed=True)))
        return self._tables[op][0]

    def waves(self, op: Op, hits: DeviceStack) -> Iterator[DeviceStack]:
        """Yield operands. The caller enqueues a kernel for each, before it asks for the next."""
        compute, (_, *tables) = self._streams.compute, self._tables[op]
        if not self._waves[op]:
            yield hits
        for wave, addresses in zip(self._waves[op], tables, strict=True):
            assert wave.copy and hits.heat is not None and isinstance(hits.experts, dict)
            compute.wait(wave.copy[1])
            slots = {upload.slot.data_ptr(): upload.slot for upload in wave.uploads}
            yield replace(hits, experts=ChainMap(slots, hits.experts), addresses=addresses)
            wave.buffer.unread = compute.record()
            self.upload_ahead()
            # Every wave counts the whole routing, so the later ones count into a dummy.
            hits = replace(hits, heat=torch.empty_like(hits.heat))

    def end_layer(self) -> None:
        self._dense_since = self._streams.compute.record(timed=True)

    def record_costs(self) -> None:
        """Learn from the step, once it has ended."""
        waves = [wave for own in self._waves.values() for wave in own]
        nbytes = sum(self._cache.nbytes(wave.uploads) for wave in waves)
        self._costs.record_upload(nbytes, _seconds([wave.copy for wave in waves if wave.copy]))
        self._costs.record_dense(self._tokens * len(self._dense), _seconds(self._dense))

    def _to_upload(self, op: Op) -> list[int]:
        """The uncached experts that are expected to have too many tokens for the CPU.

        The heat only breaks ties. It comes from other prompts, and one in another language would
        send thousands of tokens to experts that it calls cold.
        """
        layer, stack = self._layers[op], op.arguments["stack"]
        shares = np.full(stack.count, 1 / stack.count)
        if self._last_routed is not None and (last := self._last_routed[layer]).sum() > 0:
            shares = (1 - _TRUST) * shares + _TRUST * last[: stack.count] / last.sum()
        expected = shares * (self._tokens * op.arguments["routing"].width / 2)
        misses = np.flatnonzero(self._cache.table.places[layer, : stack.count] == ABSENT)
        misses = misses[
            np.lexsort((self._cache.source.usage.heat[layer, misses], expected[misses]))
        ]
        for_cpu = self._costs.for_cpu(expected[misses], stack.expert_bytes, self._tokens)
        return sorted(misses[for_cpu:].tolist())

    def _borrow_buffers(self) -> list[_Buffer]:
        """Borrow two buffers, each as large as any layer's uploads but at most half the cache."""
        unread = self._streams.compute.record()  # earlier steps may read the evicted experts
        buffers, slots = [_Buffer(unread), _Buffer(unread)], self._cache.lend()
        half, borrowed = self._cache.room / 2, None
        # Each eviction may add a miss, so this repeats until the buffers stop growing.
        while borrowed != (borrowed := [buffer.nbytes for buffer in buffers]):
            needs: dict[int, int] = {}  # the most slots of each size
            for op, room in self._rooms.items():
                needs[room] = max(needs.get(room, 0), len(self._to_upload(op)))
            for buffer, (room, count) in product(buffers, needs.items()):
                while buffer.nbytes < half and buffer.capacity(room) < count:
                    if (slot := next(slots, None)) is None:
                        break
                    buffer.extend(slot)
        return buffers

    def _cut_into_waves(self, buffers: list[_Buffer]) -> dict[Op, list[_Wave]]:
        slots = {(b, room): b.slots(room) for b in buffers for room in set(self._rooms.values())}
        waves: dict[Op, list[_Wave]] = {op: [] for op in self._layers}
        turns = cycle(buffers)
        for op, room in self._rooms.items():
            experts = self._to_upload(op)
            while experts and any(slots[buffer, room] for buffer in buffers):
                if own := slots[buffer := next(turns), room]:
                    pairs = zip(experts, own, strict=False)
                    waves[op].append(_Wave(buffer, [Upload(self._layers[op], *p) for p in pairs]))
                    experts = experts[len(own) :]
        return waves

    def _upload_tables(self) -> dict[Op, list[Tensor]]:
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
        return {
            op: list(part[:, : op.arguments["stack"].count].unbind())
            for op, part in zip(self._waves, parts, strict=True)
        }


def _adjoins(first: Tensor, nbytes: int, slot: Tensor) -> bool:
    """Whether a slot follows those bytes, within the same allocation."""
    return bool(slot.storage_offset()) and slot.data_ptr() == first.data_ptr() + nbytes


def _seconds(intervals: list[_Interval]) -> float:
    return float(sum(start.elapsed_time(end) for start, end in intervals)) / 1000
