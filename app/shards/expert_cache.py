"""The expert cache for MoE offload, and the usage counts that decide what it keeps.

Each layer brings some slots with it, and takes them along when it moves. In between, any expert of
the same form may use any of them, so the cache follows use across layers.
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

_HALF_LIFE = 32.0  # tokens after which a use counts half
_MAX_STEP_TOKENS = 8  # a prefill chunk counts as this many, or it would flush the cache
_READ_BYTES = 8 << 20
_GRACE_SECONDS = 1
_SPARE = -1  # the owner of the one slot that a form gets if no layer brought any

Counts = NDArray[np.int64]
S = TypeVar("S")
Wave = dict[int, S]  # experts to compute together, and their slots: valid until the next wave
Fill = Callable[[Stack, Sequence[tuple[S, memoryview]]], None]
Fetch = Callable[[list[ExpertKey], list[S]], bool]  # fills slots without a lease, if it can


class ExpertCache(Generic[S]):
    """One shard's cached experts, in its device's format. It knows no device: slots are opaque."""

    def __init__(self, source: ExpertSource, allocate: Callable[[Stack, int], list[S]]) -> None:
        self.source, self._allocate = source, allocate
        self._groups: dict[Hashable, _SlotGroup[S]] = {}
        self._index: dict[int, dict[int, int]] = {}  # layer, expert: index in its form's slots
        self.lock = threading.RLock()  # keeps layers from coming or going during a step's waves

    def add(self, layer: int, fill: Fill[S]) -> None:
        """Add a layer's slots, filled with its hottest experts. Steps go on during the reads."""
        stack, count = self.source.stacks[layer], self.source.slots[layer]
        slots, hottest = self._allocate(stack, count), self.source.usage.hottest(layer, count)
        places = dict(zip(hottest, slots, strict=False))
        with closing(self.source.batches(layer, hottest, count)) as batches:
            for experts, reads in batches:
                data = [self.source.bytes_of(layer, read) for read in reads]
                fill(stack, [(places[e], part) for e, part in zip(experts, data, strict=True)])
        keys = [ExpertKey(layer, expert) for expert in hottest]
        with self.lock:
            self._index[layer] = {}
            self._extend(stack, layer, slots, keys)

    def retain(self, layers: Collection[int]) -> None:
        """Drop the experts and slots of other layers. Memory is freed with its last reference."""
        with self.lock:
            old, self._groups = self._groups, {}
            self._index = {layer: {} for layer in self._index if layer in layers}
            stacks = [self.source.stacks[layer] for layer in self._index]
            for form, stack in {stack.form: stack for stack in stacks}.items():
                group = old[form]
                for owner in dict.fromkeys(owner for owner in group.owners if owner in layers):
                    own = [at for at, other in enumerate(group.owners) if other == owner]
                    keys = [group.keys[at] for at in own]
                    kept = [key if key and key.layer in layers else None for key in keys]
                    self._extend(stack, owner, [group.slots[at] for at in own], kept)
                self._groups.setdefault(form, _SlotGroup())

    def look_up(self, layer: int, routed: Counts, tokens: int) -> tuple[Wave[S], list[int]]:
        """Record a step's token count for each expert. Returns the hits and the misses."""
        usage, places, group = self.source.usage, self._index[layer], self._group_of(layer)
        (wanted,) = routed.nonzero()
        usage.record(layer, wanted, routed[wanted], tokens)
        scores, hits, misses = usage.scores[layer], {}, []
        for expert in wanted.tolist():
            if (at := places.get(expert)) is None:
                misses.append(expert)
            else:
                hits[expert], group.scores[at] = group.slots[at], scores[expert]
        usage.hits[layer] += len(hits)
        usage.misses[layer] += len(misses)
        return hits, misses

    def prefetch(self, layer: int, routed: Counts, tokens: int) -> None:
        """If a step wants most of a layer's experts, it will want most of the next layer's."""
        if tokens > 1 and 2 * np.count_nonzero(routed) > len(routed):
            self._prefetch_after(layer)

    def waves(
        self, layer: int, routed: Counts, tokens: int, fill: Fill[S], fetch: Fetch[S] | None = None
    ) -> Generator[tuple[Wave[S], bool], None, None]:
        """Yield each wanted expert once, in waves, with whether a wave is the last. The next wave
        is read while one is computed. Close the generator when done."""
        with self.lock:
            hits, misses = self.look_up(layer, routed, tokens)
            self.prefetch(layer, routed, tokens)
            if misses and not (fetch and self._fetch(layer, hits, misses, fetch)):
                yield from self.load_misses(layer, hits, misses, fill)
            else:
                yield hits, True

    def load_misses(
        self, layer: int, wave: Wave[S], misses: list[int], fill: Fill[S]
    ) -> Generator[tuple[Wave[S], bool], None, None]:
        """Load misses and yield waves, after `look_up`. The caller holds the lock through both."""
        stack, group = self.source.stacks[layer], self._group_of(layer)
        if misses and not group.slots:
            self._extend(stack, _SPARE, self._allocate(stack, 1), [])
        # The hottest come last, so that they are the ones to stay if there is room for few.
        misses = sorted(misses, key=self.source.usage.scores[layer].__getitem__)
        with closing(self.source.batches(layer, misses, len(group.slots))) as batches:
            for experts, reads in batches:
                is_full = len(wave) + len(experts) > len(group.slots)
                if wave and (is_full or not all(read.done() for read in reads)):
                    yield wave, False
                    wave = {}
                data = [self.source.bytes_of(layer, read) for read in reads]
                places = self._evict(layer, len(experts), keep=wave)
                fill(stack, [(group.slots[at], d) for at, d in zip(places, data, strict=True)])
                for expert, at in zip(experts, places, strict=True):
                    self._put(group, at, ExpertKey(layer, expert))
                    wave[expert] = group.slots[at]
                if experts[-1] != misses[-1]:
                    yield wave, False
                    wave = {}
        yield wave, True

    def admit(self, key: ExpertKey, data: memoryview, fill: Fill[S]) -> None:
        """Cache an expert that no step is waiting for, if it deserves a slot."""
        layer, expert = key
        if expert in self._index[layer] or self.source.usage.scores[key] <= self.min_score(layer):
            return
        group, (at,) = self._group_of(layer), self._evict(layer, 1, keep=())
        fill(self.source.stacks[layer], [(group.slots[at], data)])
        self._put(group, at, key)

    def slots(self) -> list[S]:
        return [slot for group in self._groups.values() for slot in group.slots]

    def min_score(self, layer: int) -> float:
        """The score that an expert of this layer must beat to get a slot."""
        return float(self._group_of(layer).scores.min(initial=np.inf))

    def _fetch(self, layer: int, wave: Wave[S], misses: list[int], fetch: Fetch[S]) -> bool:
        """Read all the misses straight into slots and add them to `wave`, or else add none."""
        group = self._group_of(layer)
        if len(wave) + len(misses) > len(group.slots):
            return False
        keys = [ExpertKey(layer, expert) for expert in misses]
        places = self._evict(layer, len(misses), keep=wave)
        if not fetch(keys, [group.slots[at] for at in places]):
            return False
        for key, at in zip(keys, places, strict=True):
            self._put(group, at, key)
            wave[key.expert] = group.slots[at]
        return True

    def _group_of(self, layer: int) -> _SlotGroup[S]:
        return self._groups[self.source.stacks[layer].form]

    def _extend(
        self, stack: Stack, owner: int, slots: list[S], keys: Sequence[ExpertKey | None]
    ) -> None:
        group = self._groups.setdefault(stack.form, _SlotGroup())
        first = len(group.slots)
        group.slots += slots
        group.owners += [owner] * len(slots)
        group.keys += [None] * len(slots)
        group.scores = np.concatenate([group.scores, np.full(len(slots), -np.inf)])
        for at, key in enumerate(keys, first):
            if key:
                self._put(group, at, key)

    def _put(self, group: _SlotGroup[S], at: int, key: ExpertKey) -> None:
        group.keys[at], group.scores[at] = key, self.source.usage.scores[key]
        self._index[key.layer][key.expert] = at

    def _evict(self, layer: int, count: int, keep: Collection[int]) -> list[int]:
        group = self._group_of(layer)
        scores = group.scores.copy()
        scores[[self._index[layer][expert] for expert in keep]] = np.inf
        places: list[int] = scores.argpartition(count - 1)[:count].tolist()
        for at in places:
            if key := group.keys[at]:
                del self._index[key.layer][key.expert]
            group.keys[at], group.scores[at] = None, -np.inf
        return places

    def _prefetch_after(self, layer: int) -> None:
        assert self.source.store
        if following := min((other for other in self._index if other > layer), default=0):
            experts = range(self.source.stacks[following].count)
            absent = set(experts) - self._index[following].keys()
            self.source.store.prefetch([ExpertKey(following, e) for e in sorted(absent)])


class _SlotGroup(Generic[S]):
    """The slots for experts of one form, as parallel lists."""

    def __init__(self) -> None:
        self.slots: list[S] = []
        self.owners: list[int] = []
        self.keys: list[ExpertKey | None] = []
        self.scores = np.empty(0)  # of the expert in each


@dataclass(frozen=True)
class ExpertSource:
    """What all shards share of a model's experts: their shapes, their usage and their store."""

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
        self, layer: int, experts: Sequence[int], max_count: int
    ) -> Generator[tuple[Sequence[int], Sequence[Future[memoryview]]], None, None]:
        """Lease a few experts at a time, and read one group ahead. Each group is released when the
        next is asked for. Close the generator when done."""
        assert self.store
        size = max(1, min(max_count, _READ_BYTES // self.stacks[layer].expert_bytes))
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
        """Wait for a read and check its size: kernels trust sizes, and a store may be a plug-in."""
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


class ExpertUsage:
    """How often each expert is used. Arrays are [layer, ...]; each shard writes its own rows."""

    def __init__(self, layers: int, experts: int) -> None:
        self.heat: Counts = np.zeros((layers, experts), np.int64)  # tokens routed to each
        self.hits: Counts = np.zeros(layers, np.int64)  # experts that a step found in a cache
        self.misses: Counts = np.zeros(layers, np.int64)
        # log2 of the decayed uses, plus the time in half-lives, so idle experts need no update.
        self.scores = np.full((layers, experts), -np.inf)
        self.remote_reads = StoreStatistics(0, 0)  # by the stores of other machines
        self._clock = np.zeros(layers)

    @classmethod
    def of(cls, graph: Graph) -> ExpertUsage:
        return cls(graph.layers, max((stack.count for stack in graph.stacks.values()), default=0))

    def remember(self, heat: Counts) -> None:
        """Start from an earlier run's counts, as if they were spread over one half-life."""
        self.heat[:] = heat
        with np.errstate(divide="ignore"):
            self.scores[:] = np.log2(heat * _HALF_LIFE / np.maximum(1, heat.max(1, keepdims=True)))

    def record(self, layer: int, experts: Counts, routed: Counts, tokens: int) -> None:
        counted = min(tokens, _MAX_STEP_TOKENS)
        now = self._clock[layer] = self._clock[layer] + counted / _HALF_LIFE
        scores = self.scores[layer]
        scores[experts] = np.logaddexp2(scores[experts], np.log2(routed * (counted / tokens)) + now)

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
        """The `count` experts of a layer with the highest scores. Unused ones are left out."""
        scores = self.scores[layer]
        return [int(e) for e in np.argsort(-scores, kind="stable")[:count] if scores[e] > -np.inf]
