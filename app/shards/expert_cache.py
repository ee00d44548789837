"""Which experts are used, and so which are worth keeping.

What all shards know of a model's experts.

A shard's cache of experts, in its device's own form. It knows no device: a slot is opaque.

Each layer brings some slots with it, and takes them along when it moves. In between, any expert
of the same form may lie in any of them, so the cache follows use across layers.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..core.errors import ExpertStoreError, LayershiftError
from ..core.protocols import READ_DEADLINE, ExpertKey, ExpertStore, StoreStatistics
from ..core.request import Json
from ..ir.graph import Graph
from ..ir.values import Stack

Counts = NDArray[np.int64]

HALF_LIFE = 32.0  # tokens after which a use counts half
_LONGEST_STEP = 8  # a chunk of a prompt counts as this many tokens, or it would flush the cache
_READ_BYTES = 8 << 20
_GRACE_SECONDS = 1
S = TypeVar("S")
Wave = dict[int, S]  # slots by expert. They stay as they are until the next wave is asked for
Fill = Callable[[Stack, Sequence[tuple[S, memoryview]]], None]
Fetch = Callable[[list[ExpertKey], list[S]], bool]  # fills slots without a lease, if it can

_SPARE = -1  # the owner of the one slot that a form gets if no layer brought any


class ExpertUsage:
    """Every array is [layer, ...], and a layer's row is written by the shard that runs it."""

    def __init__(self, layers: int, experts: int) -> None:
        self.heat: Counts = np.zeros((layers, experts), np.int64)  # tokens routed to each
        self.hits: Counts = np.zeros(layers, np.int64)  # experts that a step found in a cache
        self.misses: Counts = np.zeros(layers, np.int64)
        # log2 of the decayed uses, plus the time in half-lives: so idle ones need no update.
        self.worth = np.full((layers, experts), -np.inf)
        self.remote_reads = StoreStatistics(0, 0)  # by the stores of other machines
        self._clock = np.zeros(layers)

    @classmethod
    def of(cls, graph: Graph) -> ExpertUsage:
        return cls(graph.layers, max((stack.count for stack in graph.stacks.values()), default=0))

    def remember(self, heat: Counts) -> None:
        """Start from an earlier run's counts, as if they were spread over one half-life."""
        self.heat[:] = heat
        with np.errstate(divide="ignore"):
            self.worth[:] = np.log2(heat * HALF_LIFE / np.maximum(1, heat.max(1, keepdims=True)))

    def note(self, layer: int, experts: Counts, visits: Counts, tokens: int) -> None:
        counted = min(tokens, _LONGEST_STEP)
        now = self._clock[layer] = self._clock[layer] + counted / HALF_LIFE
        worth = self.worth[layer]
        worth[experts] = np.logaddexp2(worth[experts], np.log2(visits * (counted / tokens)) + now)

    def counts(self) -> Counts:
        """A copy of each layer's hits, misses and heat, side by side."""
        return np.column_stack([self.hits, self.misses, self.heat])

    def add_remote(self, layers: Mapping[int, Counts], reads: StoreStatistics) -> None:
        """Add what another machine has counted since its last report."""
        for layer, counts in layers.items():
            self.hits[layer] += counts[0]
            self.misses[layer] += counts[1]
            self.heat[layer] += counts[2:]
        self.remote_reads = StoreStatistics(*map(sum, zip(self.remote_reads, reads, strict=True)))

    def hottest(self, layer: int, count: int) -> list[int]:
        """Of those that have been used."""
        worth = self.worth[layer]
        return [int(e) for e in np.argsort(-worth, kind="stable")[:count] if worth[e] > -np.inf]


@dataclass(frozen=True)
class ExpertSource:
    stacks: Mapping[int, Stack]  # by layer
    usage: ExpertUsage
    slots: Mapping[int, int] = field(default_factory=dict)  # of each layer that uses the store
    store: ExpertStore | None = None
    name: str = "resident"
    deadline: float = READ_DEADLINE  # seconds

    def local_reads(self) -> StoreStatistics:
        return self.store.statistics() if self.store else StoreStatistics(0, 0)

    def status(self) -> Json:
        hits, misses = int(self.usage.hits.sum()), int(self.usage.misses.sum())
        local, remote = self.local_reads(), self.usage.remote_reads
        return {
            "hits": hits,
            "misses": misses,
            "hit_rate": hits / (hits + misses) if hits + misses else None,
            "reads": local.reads + remote.reads,
            "bytes_read": local.bytes_read + remote.bytes_read,
        }

    def heat_rows(self) -> dict[Stack, Counts]:
        return {stack: self.usage.heat[i, : stack.count] for i, stack in self.stacks.items()}

    def batches(
        self, layer: int, experts: Sequence[int], most: int
    ) -> Generator[tuple[Sequence[int], Sequence[Future[memoryview]]], None, None]:
        """Leases of a few experts at a time, each released when the next is asked for. The one
        after is being read meanwhile. Close it when done."""
        assert self.store
        size = max(1, min(most, _READ_BYTES // self.stacks[layer].expert_bytes))
        leases: deque[tuple[list[ExpertKey], Sequence[Future[memoryview]]]] = deque()
        try:
            for start in range(0, len(experts), size):
                for ahead in (start, start + size)[len(leases) :]:
                    if keys := [ExpertKey(layer, e) for e in experts[ahead : ahead + size]]:
                        leases.append((keys, self.store.lease(keys)))
                yield experts[start : start + size], leases[0][1]
                self.store.release(leases.popleft()[0])
        finally:
            for keys, _ in leases:
                self.store.release(keys)

    def bytes_of(self, layer: int, read: Future[memoryview]) -> memoryview:
        """Waits. Kernels trust sizes, and a store may be anyone's code."""
        # A store that keeps the deadline itself gets a moment to say why it failed.
        if not (read.done() or wait([read], self.deadline + _GRACE_SECONDS).done):
            raise ExpertStoreError(
                f"The expert store {self.name} gave no answer within {self.deadline:g} seconds. "
                "Check it, or raise --expert-option deadline=SECONDS."
            )
        try:
            data = memoryview(read.result()).cast("B")
        except LayershiftError:
            raise
        except Exception as error:
            raise ExpertStoreError(f"The expert store {self.name} failed: {error!r}") from error
        if len(data) != (size := self.stacks[layer].expert_bytes):
            raise ExpertStoreError(
                f"The expert store {self.name} gave {len(data)} bytes for an expert of {size}."
            )
        return data


class _SlotGroup(Generic[S]):
    """Those for experts of one form."""

    def __init__(self) -> None:
        self.slots: list[S] = []
        self.owners: list[int] = []
        self.keys: list[ExpertKey | None] = []
        self.worth = np.empty(0)  # of the expert in each


class ExpertCache(Generic[S]):
    def __init__(self, source: ExpertSource, allocate: Callable[[Stack, int], list[S]]) -> None:
        self.source, self._allocate = source, allocate
        self._forms: dict[Hashable, _SlotGroup[S]] = {}
        self._places: dict[int, dict[int, int]] = {}  # layer, expert: index in its form's slots
        self.lock = threading.RLock()  # a step's waves against layers that come and go

    def add(self, layer: int, fill: Fill[S]) -> None:
        """A layer arrives with its hottest experts. Steps go on while those are read."""
        stack, count = self.source.stacks[layer], self.source.slots[layer]
        slots, hottest = self._allocate(stack, count), self.source.usage.hottest(layer, count)
        places = dict(zip(hottest, slots, strict=False))
        with closing(self.source.batches(layer, hottest, count)) as batches:
            for experts, reads in batches:
                data = [self.source.bytes_of(layer, read) for read in reads]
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
                self.source.stacks[layer].form: self.source.stacks[layer] for layer in self._places
            }
            for form, stack in stacks.items():
                held = old[form]
                for owner in dict.fromkeys(owner for owner in held.owners if owner in layers):
                    own = [at for at, other in enumerate(held.owners) if other == owner]
                    keys = [held.keys[at] for at in own]
                    kept = [key if key and key.layer in layers else None for key in keys]
                    self._extend(stack, owner, [held.slots[at] for at in own], kept)
                self._forms.setdefault(form, _SlotGroup())

    def look_up(self, layer: int, visits: Counts, tokens: int) -> tuple[Wave[S], list[int]]:
        """Note a step's visits to each expert. Gives those that are cached, and the others."""
        usage, places, held = self.source.usage, self._places[layer], self._slots_of(layer)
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
        stack, held = self.source.stacks[layer], self._slots_of(layer)
        if misses and not held.slots:
            self._extend(stack, _SPARE, self._allocate(stack, 1), [])
        # The hottest come last, so that they are the ones to stay if there is room for few.
        misses = sorted(misses, key=self.source.usage.worth[layer].__getitem__)
        with closing(self.source.batches(layer, misses, len(held.slots))) as batches:
            for experts, reads in batches:
                is_crowded = len(wave) + len(experts) > len(held.slots)
                if wave and (is_crowded or not all(read.done() for read in reads)):
                    yield wave, False
                    wave = {}
                data = [self.source.bytes_of(layer, read) for read in reads]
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
        if expert in self._places[layer] or self.source.usage.worth[key] <= self.least_worth(layer):
            return
        held, (at,) = self._slots_of(layer), self._vacate(layer, 1, spared=())
        fill(self.source.stacks[layer], [(held.slots[at], data)])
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

    def _slots_of(self, layer: int) -> _SlotGroup[S]:
        return self._forms[self.source.stacks[layer].form]

    def _extend(
        self, stack: Stack, owner: int, slots: list[S], keys: Sequence[ExpertKey | None]
    ) -> None:
        held = self._forms.setdefault(stack.form, _SlotGroup())
        first = len(held.slots)
        held.slots += slots
        held.owners += [owner] * len(slots)
        held.keys += [None] * len(slots)
        held.worth = np.concatenate([held.worth, np.full(len(slots), -np.inf)])
        for at, key in enumerate(keys, first):
            if key:
                self._put(held, at, key)

    def _put(self, held: _SlotGroup[S], at: int, key: ExpertKey) -> None:
        held.keys[at], held.worth[at] = key, self.source.usage.worth[key]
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
        assert self.source.store
        if following := min((other for other in self._places if other > layer), default=0):
            absent = (
                set(range(self.source.stacks[following].count)) - self._places[following].keys()
            )
            self.source.store.prefetch([ExpertKey(following, e) for e in sorted(absent)])
