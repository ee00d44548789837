"""The places of a card's expert cache. Several streams use each, so each has its own events.

A lane's layers whose experts come from the store. It all blocks: none of it is for the loop.

An expert that the CPU computes would never reach the card's cache. These bring the hot ones.

With the `host` store: the CPU's share of the experts that a card lacks.

Whether an expert that the card lacks is computed on the CPU or uploaded. Pure arithmetic.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from ...core.protocols import ExpertKey
from ...ir.values import Op, Stack
from ...kernels import registry
from ...kernels.cpu.runner import ThreadTeam, compute_on_host, count_assignments
from ...kernels.cuda.weights import bind_stack, expert_room, repack
from ...kernels.dequantize import Floats
from ...stores.experts.local import HostStore
from ..expert_cache import Counts, ExpertCache, ExpertSource, Fill, Wave
from . import memory, runtime
from .memory import Staging, Uploader
from .runner import GraphBreak
from .runtime import Streams

BREAKS_EACH = 4  # between two promotions at least, which bounds their share of a step
_MARGIN = 1.0  # of worth: twice the use of what it displaces, or two would keep changing places
_LEARNING = 1 / 8  # of the way to what was measured
_MOST_SURPRISE = 4.0  # one stall must not look like a slow device
_FORGETTING = 1 / 512  # of the way back to the first guess


@dataclass(eq=False)
class GpuExpertSlot:
    data: Tensor
    last_use: runtime.Event  # it may be written once this has passed
    is_fresh: bool = False  # that use is a write, for which the compute stream has yet to wait


def allocate_slots(stream: runtime.Stream, stack: Stack, count: int) -> list[GpuExpertSlot]:
    if not count:
        return []
    with stream.current():
        rows = memory.allocate(stream, count, expert_room(stack))
        zeroed = stream.mark()
        return [GpuExpertSlot(row, zeroed) for row in rows.unbind()]


def fill_slots(
    uploader: memory.Uploader, stack: Stack, parts: Sequence[tuple[GpuExpertSlot, memoryview]]
) -> None:
    """Enqueues it. Each expert crosses the bus before its slot is needed."""
    stream = uploader.stream
    with stream.current():
        for slot, data in parts:
            plain = uploader.upload_bytes(data)
            stream.wait(slot.last_use)
            try:
                repack(stack, plain, slot.data)
            finally:
                slot.last_use, slot.is_fresh = stream.mark(), True


@contextmanager
def reading_slots(compute: runtime.Stream, slots: Collection[GpuExpertSlot]) -> Iterator[None]:
    """Around enqueuing kernels that read these."""
    for slot in slots:
        if slot.is_fresh:
            compute.wait(slot.last_use)
    try:
        yield
    finally:
        read = compute.mark()
        for slot in slots:
            slot.last_use, slot.is_fresh = read, False


class OffloadedExperts:
    def __init__(self, source: ExpertSource, streams: Streams, tuned: bool, threads: int) -> None:
        self._source, self._streams, self._tuned = source, streams, tuned
        self._cache = ExpertCache(source, partial(allocate_slots, streams.supplies))
        self._fill = partial(fill_slots, Uploader(streams.supplies))
        self._promotions = Promotions(self._cache, self._fill)
        self._host: HostMisses | None = None
        if isinstance(source.store, HostStore) and source.store.library:
            self._host = HostMisses(source.store, threads)

    def add(self, layer: int, uploader: Uploader) -> None:
        """With an uploader of the caller's, so that steps do not queue behind it."""
        try:
            self._cache.add(layer, partial(fill_slots, uploader))
        finally:
            uploader.stream.wait(self._streams.supplies.mark())  # which zeroes the new slots

    def retain(self, layers: Collection[int]) -> None:
        with self._cache.lock:
            self._promotions.retain(layers)
            held = self._cache.slots()
            self._cache.retain(layers)
            last_uses = {slot.last_use for slot in set(held).difference(self._cache.slots())}
        for last_use in last_uses:  # a step in flight may have any layer's expert in them
            last_use.synchronize()

    def close(self) -> None:
        self.retain(())
        self._streams.supplies.mark().synchronize()  # it may be reading the pinned chunks
        if self._host:
            self._host.close()

    def compute(self, pause: GraphBreak, staging: Staging) -> Tensor:
        """On the compute stream. `staging` is cleared of what the break before left there."""
        routing = self._learn_routing(pause, staging)
        with self._cache.lock, closing(self._sums(pause, routing, staging)) as sums:
            total = next(sums)
            for other in sums:
                total += other
        return total

    def _learn_routing(self, pause: GraphBreak, staging: Staging) -> Floats:
        routing = staging.download(pause.arguments["routing"])
        arrived = self._streams.compute.mark()
        with self._cache.lock:
            self._promotions.advance()
        arrived.synchronize()
        routing = routing.copy()
        staging.clear()
        return routing

    def _sums(
        self, pause: GraphBreak, routing: Floats, staging: Staging
    ) -> Generator[Tensor, None, None]:
        """The hits go first, so that the card is at work while the host sees to the misses."""
        layer, cache, host = pause.arguments["stack"].layer, self._cache, self._host
        visits = count_assignments(routing, self._source.stacks[layer].count)
        self._source.usage.heat[layer, : len(visits)] += visits
        hits, misses = cache.look_up(layer, visits, len(routing))
        for_cpu, misses = host.split(pause.op, misses, visits) if host else ([], misses)
        if host and for_cpu:
            on_cpu = host.begin(pause, for_cpu, visits, routing, self._streams.compute, staging)
        if hits:
            yield self._sum(pause, hits, staging)
        if not host:  # whose store would unpack what the CPU computes where it lies
            cache.look_ahead(layer, visits, len(routing))
        if misses:
            yield from self._uploaded(pause, misses, staging)
        if for_cpu:
            yield staging.upload(on_cpu())
            self._promotions.consider(layer, for_cpu)

    def _uploaded(self, pause: GraphBreak, misses: list[int], staging: Staging) -> Iterator[Tensor]:
        layer, started = pause.arguments["stack"].layer, time.perf_counter()
        with closing(self._cache.bring(layer, {}, misses, self._fill)) as waves:
            for wave, _ in waves:
                yield self._sum(pause, wave, staging)
        if self._host:
            self._streams.supplies.mark().synchronize()  # the time on the bus counts too
            nbytes = self._source.stacks[layer].expert_bytes
            self._host.note_upload(len(misses), nbytes, time.perf_counter() - started)

    def _sum(self, pause: GraphBreak, wave: Wave[GpuExpertSlot], staging: Staging) -> Tensor:
        """Each wave has a table of its own, so none changes under a kernel that is queued."""
        stack = pause.op.arguments["stack"]
        experts = {expert: slot.data for expert, slot in wave.items()}
        addresses = np.zeros(stack.count, np.int64)
        addresses[list(experts)] = [data.data_ptr() for data in experts.values()]
        operand = bind_stack(stack, experts, staging.upload(addresses), self._tuned)
        with reading_slots(self._streams.compute, wave.values()):
            total = pause.kernel(pause.arrays, **pause.arguments | {"stack": operand})
        assert total is not None
        return total


class Promotions:
    """One at a time, which the store's threads read while steps go on. Hold the cache's lock."""

    def __init__(self, cache: ExpertCache[GpuExpertSlot], fill: Fill[GpuExpertSlot]) -> None:
        assert cache.source.store
        self._cache, self._store, self._fill = cache, cache.source.store, fill
        self._pending: tuple[ExpertKey, Future[memoryview]] | None = None
        self._breaks = 0

    def consider(self, layer: int, misses: list[int]) -> None:
        if self._pending or self._breaks < BREAKS_EACH:
            return
        worth = self._cache.source.usage.worth[layer]
        key = ExpertKey(layer, max(misses, key=worth.__getitem__))
        if worth[key.expert] > self._cache.least_worth(layer) + _MARGIN:
            self._pending, self._breaks = (key, self._store.lease([key])[0]), 0

    def advance(self) -> None:
        """At each break, while the card works towards it."""
        self._breaks += 1
        if self._pending and self._pending[1].done():
            key, read = self._pending
            try:
                self._cache.admit(key, self._cache.source.bytes_of(key.layer, read), self._fill)
            finally:
                self.retain(())

    def retain(self, layers: Collection[int]) -> None:
        if self._pending and (key := self._pending[0]).layer not in layers:
            self._pending = None
            self._store.release([key])


class HostMisses:
    def __init__(self, store: HostStore, threads: int) -> None:
        assert store.library
        self._store, self._team = store, ThreadTeam(store.library, threads)
        self._costs = MissCosts()
        self._vectors: dict[int, dict[str, list[Floats | None]]] = {}  # by layer

    def split(self, op: Op, misses: list[int], visits: Counts) -> tuple[list[int], list[int]]:
        """The experts for the CPU, and those to upload."""
        if not misses or not registry.has_c_kernel(op, self._team.library):
            return [], misses
        self._costs = self._costs.aged()
        return self._costs.split({expert: int(visits[expert]) for expert in misses})

    def note_upload(self, experts: int, nbytes: int, seconds: float) -> None:
        self._costs = self._costs.after_upload(experts, nbytes, seconds)

    def begin(
        self,
        pause: GraphBreak,
        experts: list[int],
        visits: Counts,
        routing: Floats,
        compute: runtime.Stream,
        staging: Staging,
    ) -> Callable[[], Floats]:
        """Fetch the inputs, ahead of the card's own share. The result blocks, and gives the sum."""
        given, op = pause.arguments, pause.op
        x, layer = staging.download(given["x"]), given["stack"].layer
        if layer not in self._vectors:
            self._vectors[layer] = {
                name: [None if vector is None else vector.cpu().numpy() for vector in given[name]]
                for name in ("scales", "biases")
            }
        arrived = compute.mark()

        def finish() -> Floats:
            arrived.synchronize()
            stack, vectors = self._store.stacks[layer], self._vectors[layer]
            started = time.perf_counter()
            total = compute_on_host(op, stack, experts, x, routing, vectors, self._team)
            seconds, nbytes = time.perf_counter() - started, op.arguments["stack"].expert_bytes
            count = int(visits[experts].sum())
            self._costs = self._costs.after_cpu(len(experts), count, nbytes, seconds)
            return total

        return finish

    def close(self) -> None:
        self._team.stop()


@dataclass(frozen=True)
class MissCosts:
    """In seconds for a byte of an expert. The defaults are guesses, for a desktop."""

    upload: float = 1 / 4e9
    first_visit: float = 1 / 20e9  # on the CPU, where it is the wait for memory
    further_visit: float = 1 / 200e9

    def split(self, visits: Mapping[int, int]) -> tuple[list[int], list[int]]:
        """The experts for the CPU, and those to upload. One thread leads both, so costs add."""
        most = 1 + (self.upload - self.first_visit) / self.further_visit
        return [e for e in visits if visits[e] <= most], [e for e in visits if visits[e] > most]

    def after_upload(self, experts: int, nbytes: int, seconds: float) -> MissCosts:
        surprise = _bounded(seconds / (experts * nbytes * self.upload))
        return replace(self, upload=self.upload * surprise**_LEARNING)

    def after_cpu(self, experts: int, visits: int, nbytes: int, seconds: float) -> MissCosts:
        """Each of the two costs learns by its share of the time that was expected."""
        first, further = experts * self.first_visit, (visits - experts) * self.further_visit
        surprise = _bounded(seconds / (nbytes * (first + further)))
        share = first / (first + further)
        return replace(
            self,
            first_visit=self.first_visit * surprise ** (_LEARNING * share),
            further_visit=self.further_visit * surprise ** (_LEARNING * (1 - share)),
        )

    def aged(self) -> MissCosts:
        """A way that is never taken is never measured, so in time it gets another chance."""
        guesses = vars(MissCosts())
        return MissCosts(
            **{name: own * (guesses[name] / own) ** _FORGETTING for name, own in vars(self).items()}
        )


def _bounded(surprise: float) -> float:
    return min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
