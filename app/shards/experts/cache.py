"""A shard's cache of experts, in its device's own form. It knows no device: a slot is opaque.

Each layer brings some slots with it, and takes them along when it moves. In between, any expert
of the same form may lie in any of them, so the cache follows use across layers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Generator, Hashable, Sequence
from contextlib import closing
from typing import Generic, TypeVar

import numpy as np

from ...core.experts import ExpertKey
from ...kernels.parameters import Stack
from .supply import Supply
from .usage import Counts

S = TypeVar("S")
Wave = dict[int, S]  # slots by expert. They stay as they are until the next wave is asked for
Fill = Callable[[Stack, Sequence[tuple[S, memoryview]]], None]
Fetch = Callable[[list[ExpertKey], list[S]], bool]  # fills slots without a lease, if it can

_SPARE = -1  # the owner of the one slot that a form gets if no layer brought any


class _Slots(Generic[S]):
    """Those for experts of one form."""

    def __init__(self) -> None:
        self.slots: list[S] = []
        self.owners: list[int] = []
        self.keys: list[ExpertKey | None] = []
        self.worth = np.empty(0)  # of the expert in each


class ExpertCache(Generic[S]):
    def __init__(self, supply: Supply, allocate: Callable[[Stack, int], list[S]]) -> None:
        self.supply, self._allocate = supply, allocate
        self._forms: dict[Hashable, _Slots[S]] = {}
        self._places: dict[int, dict[int, int]] = {}  # layer, expert: index in its form's slots
        self.lock = threading.RLock()  # a step's waves against layers that come and go

    def add(self, layer: int, fill: Fill[S]) -> None:
        """A layer arrives with its hottest experts. Steps go on while those are read."""
        stack, count = self.supply.stacks[layer], self.supply.slots[layer]
        slots, hottest = self._allocate(stack, count), self.supply.usage.hottest(layer, count)
        places = dict(zip(hottest, slots, strict=False))
        with closing(self.supply.batches(layer, hottest, count)) as batches:
            for experts, reads in batches:
                data = [self.supply.bytes_of(layer, read) for read in reads]
                fill(stack, [(places[e], part) for e, part in zip(experts, data, strict=True)])
        keys = [ExpertKey(layer, expert) for expert in hottest]
        with self.lock:
            self._places[layer] = {}
            self._extend(stack, layer, slots, keys)

    def retain(self, layers: Collection[int]) -> None:
        """The other layers' experts and slots go. The memory goes with the last reference."""
        with self.lock:
            old, self._forms = self._forms, {}
            self._places = {layer: {} for layer in self._places if layer in layers}
            stacks = {
                self.supply.stacks[layer].form: self.supply.stacks[layer] for layer in self._places
            }
            for form, stack in stacks.items():
                held = old[form]
                for owner in dict.fromkeys(owner for owner in held.owners if owner in layers):
                    own = [at for at, other in enumerate(held.owners) if other == owner]
                    keys = [held.keys[at] for at in own]
                    kept = [key if key and key.layer in layers else None for key in keys]
                    self._extend(stack, owner, [held.slots[at] for at in own], kept)
                self._forms.setdefault(form, _Slots())

    def look_up(self, layer: int, visits: Counts, tokens: int) -> tuple[Wave[S], list[int]]:
        """Note a step's visits to each expert. Gives those that are cached, and the others."""
        usage, places, held = self.supply.usage, self._places[layer], self._slots_of(layer)
        (wanted,) = visits.nonzero()
        usage.note(layer, wanted, visits[wanted], tokens)
        worth, hits, misses = usage.worth[layer], {}, []
        for expert in wanted.tolist():
            if (at := places.get(expert)) is None:
                misses.append(expert)
            else:
                hits[expert], held.worth[at] = held.slots[at], worth[expert]
        usage.hits[layer] += len(hits)
        usage.misses[layer] += len(misses)
        return hits, misses

    def look_ahead(self, layer: int, visits: Counts, tokens: int) -> None:
        if tokens > 1 and 2 * np.count_nonzero(visits) > len(visits):
            self._prefetch_after(layer)

    def waves(
        self, layer: int, visits: Counts, tokens: int, fill: Fill[S], fetch: Fetch[S] | None = None
    ) -> Generator[tuple[Wave[S], bool], None, None]:
        """Each wanted expert once, and whether a wave is the last. While one wave is computed,
        the next is read. Close it when done."""
        with self.lock:
            hits, misses = self.look_up(layer, visits, tokens)
            self.look_ahead(layer, visits, tokens)
            if misses and not (fetch and self._fetch(layer, hits, misses, fetch)):
                yield from self.bring(layer, hits, misses, fill)
            else:
                yield hits, True

    def bring(
        self, layer: int, wave: Wave[S], misses: list[int], fill: Fill[S]
    ) -> Generator[tuple[Wave[S], bool], None, None]:
        """As `waves`, after `look_up`. The caller holds the lock through both."""
        stack, held = self.supply.stacks[layer], self._slots_of(layer)
        if misses and not held.slots:
            self._extend(stack, _SPARE, self._allocate(stack, 1), [])
        # The hottest come last, so that they are the ones to stay if there is room for few.
        misses = sorted(misses, key=self.supply.usage.worth[layer].__getitem__)
        with closing(self.supply.batches(layer, misses, len(held.slots))) as batches:
            for experts, reads in batches:
                is_crowded = len(wave) + len(experts) > len(held.slots)
                if wave and (is_crowded or not all(read.done() for read in reads)):
                    yield wave, False
                    wave = {}
                data = [self.supply.bytes_of(layer, read) for read in reads]
                places = self._vacate(layer, len(experts), spared=wave)
                fill(stack, [(held.slots[at], part) for at, part in zip(places, data, strict=True)])
                for expert, at in zip(experts, places, strict=True):
                    self._put(held, at, ExpertKey(layer, expert))
                    wave[expert] = held.slots[at]
                if experts[-1] != misses[-1]:
                    yield wave, False
                    wave = {}
        yield wave, True

    def admit(self, key: ExpertKey, data: memoryview, fill: Fill[S]) -> None:
        """Cache an expert that no step is waiting for, if it deserves a slot."""
        layer, expert = key
        if expert in self._places[layer] or self.supply.usage.worth[key] <= self.least_worth(layer):
            return
        held, (at,) = self._slots_of(layer), self._vacate(layer, 1, spared=())
        fill(self.supply.stacks[layer], [(held.slots[at], data)])
        self._put(held, at, key)

    def slots(self) -> list[S]:
        return [slot for held in self._forms.values() for slot in held.slots]

    def least_worth(self, layer: int) -> float:
        """What an expert of this layer must be worth to deserve a slot."""
        return float(self._slots_of(layer).worth.min(initial=np.inf))

    def _fetch(self, layer: int, wave: Wave[S], misses: list[int], fetch: Fetch[S]) -> bool:
        """All into the one wave, or none."""
        held = self._slots_of(layer)
        if len(wave) + len(misses) > len(held.slots):
            return False
        keys = [ExpertKey(layer, expert) for expert in misses]
        places = self._vacate(layer, len(misses), spared=wave)
        if not fetch(keys, [held.slots[at] for at in places]):
            return False
        for key, at in zip(keys, places, strict=True):
            self._put(held, at, key)
            wave[key.expert] = held.slots[at]
        return True

    def _slots_of(self, layer: int) -> _Slots[S]:
        return self._forms[self.supply.stacks[layer].form]

    def _extend(
        self, stack: Stack, owner: int, slots: list[S], keys: Sequence[ExpertKey | None]
    ) -> None:
        held = self._forms.setdefault(stack.form, _Slots())
        first = len(held.slots)
        held.slots += slots
        held.owners += [owner] * len(slots)
        held.keys += [None] * len(slots)
        held.worth = np.concatenate([held.worth, np.full(len(slots), -np.inf)])
        for at, key in enumerate(keys, first):
            if key:
                self._put(held, at, key)

    def _put(self, held: _Slots[S], at: int, key: ExpertKey) -> None:
        held.keys[at], held.worth[at] = key, self.supply.usage.worth[key]
        self._places[key.layer][key.expert] = at

    def _vacate(self, layer: int, count: int, spared: Collection[int]) -> list[int]:
        held = self._slots_of(layer)
        worth = held.worth.copy()
        worth[[self._places[layer][expert] for expert in spared]] = np.inf
        places: list[int] = worth.argpartition(count - 1)[:count].tolist()
        for at in places:
            if key := held.keys[at]:
                del self._places[key.layer][key.expert]
            held.keys[at], held.worth[at] = None, -np.inf
        return places

    def _prefetch_after(self, layer: int) -> None:
        """A step that wants most of one layer's experts will want most of the next one's."""
        assert self.supply.store
        if following := min((other for other in self._places if other > layer), default=0):
            absent = (
                set(range(self.supply.stacks[following].count)) - self._places[following].keys()
            )
            self.supply.store.prefetch([ExpertKey(following, e) for e in sorted(absent)])
