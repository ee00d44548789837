"""The expert cache of a store that must read. A step waits for the experts that it misses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from typing import Generic, TypeVar

import numpy as np

from ..core.protocols import ExpertKey
from ..ir.values import Stack
from .expert_slots import ABSENT, SlotTable
from .expert_source import Counts, ExpertSource

S = TypeVar("S")
Wave = dict[int, S]  # experts to compute together, and their slots: valid until the next wave
Fill = Callable[[Stack, Sequence[tuple[S, memoryview]]], None]


class ExpertCache(Generic[S]):
    """One shard's cached experts, in its device's format. It reads misses from the store."""

    def __init__(self, source: ExpertSource, allocate: Callable[[Stack, int], list[S]]) -> None:
        self.source, self._allocate = source, allocate
        self.table = SlotTable[S](source)
        self.resizes = self.loads = 0  # how often the slots, or only their experts, have changed
        self._layers: set[int] = set()
        self.lock = threading.RLock()  # keeps slots from coming or going during a step's waves

    def add(self, layer: int, count: int, fill: Fill[S]) -> None:
        """Add `count` slots for a layer, filled with its hottest experts. Steps go on meanwhile."""
        stack = self.source.stacks[layer]
        slots, hottest = self._allocate(stack, count), self.source.usage.hottest(layer, count)
        targets = dict(zip(hottest, slots, strict=False))
        with closing(self.source.batches(layer, hottest, count)) as batches:
            for experts, reads in batches:
                data = [self.source.bytes_of(layer, read) for read in reads]
                fill(stack, [(targets[e], part) for e, part in zip(experts, data, strict=True)])
        with self.lock:
            self.resizes += 1
            self._layers.add(layer)
            self.table.drop_experts([layer])
            self.table.put(self.table.add(layer, slots)[: len(hottest)], layer, hottest)

    def retain(self, layers: Collection[int]) -> list[S]:
        """Drop the experts and slots of other layers. Returns those slots."""
        with self.lock:
            self.resizes += 1
            leaving = self._layers.difference(layers)
            self._layers -= leaving
            self.table.drop_experts(leaving)
            return self.table.drop_slots(leaving)

    def drop_slots(self, layers: Collection[int]) -> list[S]:
        """Drop the slots of layers that stay, and return them."""
        with self.lock:
            self.resizes += 1
            return self.table.drop_slots(layers)

    def waves(
        self, layer: int, routed: Counts, tokens: int, fill: Fill[S]
    ) -> Generator[tuple[Wave[S], bool], None, None]:
        """Yield each wanted expert once, in waves, with whether a wave is the last. The next wave
        is read while one is computed. Close the generator when done."""
        with self.lock:
            hits, misses = self._look_up(layer, routed, tokens)
            if self.wants_most(routed, tokens):
                self.prefetch_after(layer)
            if misses:
                yield from self.load_misses(layer, hits, misses, fill)
            else:
                yield hits, True

    def load_misses(
        self, layer: int, wave: Wave[S], misses: list[int], fill: Fill[S]
    ) -> Generator[tuple[Wave[S], bool], None, None]:
        """Read experts into the coldest slots, and yield them in waves, of which the first
        includes `wave`. The caller holds the lock."""
        stack, table = self.source.stacks[layer], self.table
        if not len(table.usable(layer)):  # even a cache of size 0 holds one expert of each form
            table.add(layer, self._allocate(stack, 1))
            self.resizes += 1
        room = len(table.usable(layer))
        # The hottest come last, so that they are the ones to stay if there is room for few.
        misses = sorted(misses, key=self.source.usage.scores[layer].__getitem__)
        with closing(self.source.batches(layer, misses, room)) as batches:
            for experts, reads in batches:
                is_full = len(wave) + len(experts) > room
                if wave and (is_full or not all(read.done() for read in reads)):
                    yield wave, False
                    wave = {}
                data = [self.source.bytes_of(layer, read) for read in reads]
                self.loads += 1
                table.evict(places := table.coldest(layer, len(experts), keep=wave))
                slots = [table.slots[at] for at in places.tolist()]
                fill(stack, list(zip(slots, data, strict=True)))
                table.put(places, layer, experts)
                wave.update(zip(experts, slots, strict=True))
                if experts[-1] != misses[-1]:
                    yield wave, False
                    wave = {}
        yield wave, True

    @staticmethod
    def wants_most(routed: Counts, tokens: int) -> bool:
        """Whether a step uses most of a layer's experts, and so is likely to in the next layer."""
        return tokens > 1 and 2 * int(np.count_nonzero(routed)) > len(routed)

    def prefetch_after(self, layer: int) -> None:
        """Tell the store that the next layer's absent experts will be wanted."""
        assert self.source.store
        if following := min((other for other in self._layers if other > layer), default=0):
            places = self.table.places[following, : self.source.stacks[following].count]
            absent = np.flatnonzero(places == ABSENT).tolist()
            self.source.store.prefetch([ExpertKey(following, expert) for expert in absent])

    def _look_up(self, layer: int, routed: Counts, tokens: int) -> tuple[Wave[S], list[int]]:
        """Record a step's token count for each expert. Returns the hits and the misses."""
        usage, table = self.source.usage, self.table
        (wanted,) = routed.nonzero()
        usage.record(layer, wanted, routed[wanted], tokens)
        places = dict(zip(wanted.tolist(), table.places[layer, wanted].tolist(), strict=True))
        hits = {expert: table.slots[at] for expert, at in places.items() if at != ABSENT}
        misses = [expert for expert in places if expert not in hits]
        usage.hits[layer] += len(hits)
        usage.misses[layer] += len(misses)
        return hits, misses
