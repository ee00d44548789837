"""MoE offload on a GPU: an expert cache in GPU memory, whose misses are uploaded or run on the CPU.

Everything here blocks, so none of it may run on the event loop.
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
from torch.nn import functional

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

PROMOTION_INTERVAL = 4  # graph breaks between promotions, which bounds their share of a step
_PROMOTION_MARGIN = 1.0  # in log2: twice the evicted expert's use, or the two would thrash
_LEARNING_RATE = 1 / 8  # how far a cost moves towards each measurement
_MAX_RATIO = 4.0  # one stall must not look like a slow device
_DECAY = 1 / 512  # how far a cost moves back towards its default at each break


@dataclass(eq=False)
class _GpuSlot:
    """Room for one expert. Several streams use a slot, so it has an event of its own."""

    data: Tensor
    last_use: runtime.Event  # it may be written once this has passed
    is_being_written: bool = False  # the last use is a write that compute must still wait for


class OffloadedExperts:
    """Computes one backend's offloaded expert layers. It owns their cache on the GPU."""

    def __init__(self, source: ExpertSource, streams: Streams, tuned: bool, threads: int) -> None:
        self._source, self._streams, self._tuned = source, streams, tuned
        self._cache = ExpertCache(source, partial(_allocate_slots, streams.experts))
        self._fill = partial(_fill_slots, Uploader(streams.experts))
        self._promoter = _Promoter(self._cache, self._fill)
        self._host: _CpuMisses | None = None
        if isinstance(source.store, HostStore) and source.store.library:
            self._host = _CpuMisses(source.store, threads)

    def add(self, layer: int, uploader: Uploader) -> None:
        """Add a layer. It uses the caller's uploader, so that steps do not queue behind it."""
        try:
            self._cache.add(layer, partial(_fill_slots, uploader))
        finally:
            uploader.stream.wait(self._streams.experts.record())  # it zeroes the slots

    def retain(self, layers: Collection[int]) -> None:
        with self._cache.lock:
            self._promoter.retain(layers)
            held = self._cache.slots()
            self._cache.retain(layers)
            last_uses = {slot.last_use for slot in set(held).difference(self._cache.slots())}
        for last_use in last_uses:  # a step in flight may have any layer's expert in them
            last_use.synchronize()

    def close(self) -> None:
        self.retain(())
        self._streams.experts.record().synchronize()  # it may be reading the pinned chunks
        if self._host:
            self._host.close()

    def compute(self, call: GraphBreak, tokens: int, staging: Staging) -> Tensor:
        """Run a graph break on the compute stream. It frees what the last left in `staging`.

        Rows after the first `tokens` are padding. They get zeros, and so fetch and count nothing.
        """
        if (padding := len(call.arguments["x"]) - tokens) > 0:
            total = self.compute(_first_tokens(call, tokens), tokens, staging)
            return functional.pad(total, (0, 0, 0, padding))
        routing = self._download_routing(call, staging)
        with self._cache.lock, closing(self._partial_sums(call, routing, staging)) as sums:
            total = next(sums)
            for other in sums:
                total += other
        return total

    def _download_routing(self, call: GraphBreak, staging: Staging) -> Floats:
        routing = staging.download(call.arguments["routing"])
        arrived = self._streams.compute.record()
        with self._cache.lock:
            self._promoter.advance()
        arrived.synchronize()
        routing = routing.copy()
        staging.clear()
        return routing

    def _partial_sums(
        self, call: GraphBreak, routing: Floats, staging: Staging
    ) -> Generator[Tensor, None, None]:
        """Yield partial sums. Hits go first, so the GPU works while the host handles misses."""
        layer, cache, host = call.arguments["stack"].layer, self._cache, self._host
        counts = count_assignments(routing, self._source.stacks[layer].count)
        self._source.usage.heat[layer, : len(counts)] += counts
        hits, misses = cache.look_up(layer, counts, len(routing))
        for_cpu, misses = host.split(call.op, misses, counts) if host else ([], misses)
        if host and for_cpu:
            on_cpu = host.begin(call, for_cpu, counts, routing, self._streams.compute, staging)
        if hits:
            yield self._run_wave(call, hits, staging)
        if not host:  # a prefetch would unpack experts that the CPU computes in place
            cache.prefetch(layer, counts, len(routing))
        if misses:
            yield from self._run_misses(call, misses, staging)
        if for_cpu:
            yield staging.upload(on_cpu())
            self._promoter.consider(layer, for_cpu)

    def _run_misses(
        self, call: GraphBreak, misses: list[int], staging: Staging
    ) -> Iterator[Tensor]:
        layer, started = call.arguments["stack"].layer, time.perf_counter()
        with closing(self._cache.load_misses(layer, {}, misses, self._fill)) as waves:
            for wave, _ in waves:
                yield self._run_wave(call, wave, staging)
        if self._host:
            self._streams.experts.record().synchronize()  # the time on the bus counts too
            nbytes = self._source.stacks[layer].expert_bytes
            self._host.record_upload(len(misses), nbytes, time.perf_counter() - started)

    def _run_wave(self, call: GraphBreak, wave: Wave[_GpuSlot], staging: Staging) -> Tensor:
        """Run one wave. It has its own address table, so none changes under a queued kernel."""
        stack = call.op.arguments["stack"]
        experts = {expert: slot.data for expert, slot in wave.items()}
        addresses = np.zeros(stack.count, np.int64)
        addresses[list(experts)] = [data.data_ptr() for data in experts.values()]
        operand = bind_stack(stack, experts, staging.upload(addresses), self._tuned)
        with _reading_slots(self._streams.compute, wave.values()):
            total = call.kernel(call.arrays, **call.arguments | {"stack": operand})
        assert total is not None
        return total


class _Promoter:
    """Uploads hot experts that the CPU computes, which would otherwise never be cached.

    The store's threads read one at a time while steps go on. Callers hold the cache's lock.
    """

    def __init__(self, cache: ExpertCache[_GpuSlot], fill: Fill[_GpuSlot]) -> None:
        assert cache.source.store
        self._cache, self._store, self._fill = cache, cache.source.store, fill
        self._pending: tuple[ExpertKey, Future[memoryview]] | None = None
        self._breaks = 0

    def consider(self, layer: int, misses: list[int]) -> None:
        if self._pending or self._breaks < PROMOTION_INTERVAL:
            return
        scores = self._cache.source.usage.scores[layer]
        key = ExpertKey(layer, max(misses, key=scores.__getitem__))
        if scores[key.expert] > self._cache.min_score(layer) + _PROMOTION_MARGIN:
            self._pending, self._breaks = (key, self._store.lease([key])[0]), 0

    def advance(self) -> None:
        """Cache the pending expert if it has been read. Called as the GPU runs up to a break."""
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


class _CpuMisses:
    """Computes some cache misses on the CPU, in place in the `host` store. It owns the threads."""

    def __init__(self, store: HostStore, threads: int) -> None:
        assert store.library
        self._store, self._team = store, ThreadTeam(store.library, threads)
        self._costs = MissCosts()
        self._vectors: dict[int, dict[str, list[Floats | None]]] = {}  # by layer

    def split(self, op: Op, misses: list[int], counts: Counts) -> tuple[list[int], list[int]]:
        """Split the misses into those for the CPU and those to upload."""
        if not misses or not registry.has_c_kernel(op, self._team.library):
            return [], misses
        self._costs = self._costs.aged()
        return self._costs.split({expert: int(counts[expert]) for expert in misses})

    def record_upload(self, experts: int, nbytes: int, seconds: float) -> None:
        self._costs = self._costs.after_upload(experts, nbytes, seconds)

    def begin(
        self,
        call: GraphBreak,
        experts: list[int],
        counts: Counts,
        routing: Floats,
        compute: runtime.Stream,
        staging: Staging,
    ) -> Callable[[], Floats]:
        """Download the inputs ahead of the GPU's own work. The callable blocks for the sum."""
        given, op = call.arguments, call.op
        x, layer = staging.download(given["x"]), given["stack"].layer
        if layer not in self._vectors:
            self._vectors[layer] = {
                name: [None if vector is None else vector.cpu().numpy() for vector in given[name]]
                for name in ("scales", "biases")
            }
        arrived = compute.record()

        def finish() -> Floats:
            arrived.synchronize()
            stack, vectors = self._store.stacks[layer], self._vectors[layer]
            started = time.perf_counter()
            total = compute_on_host(op, stack, experts, x, routing, vectors, self._team)
            seconds, nbytes = time.perf_counter() - started, op.arguments["stack"].expert_bytes
            count = int(counts[experts].sum())
            self._costs = self._costs.after_cpu(len(experts), count, nbytes, seconds)
            return total

        return finish

    def close(self) -> None:
        self._team.stop()


@dataclass(frozen=True)
class MissCosts:
    """The costs of a cache miss, in seconds per byte of expert. Defaults are for a desktop."""

    upload: float = 1 / 4e9
    first_token: float = 1 / 20e9  # on the CPU, where it is bound by memory bandwidth
    further_token: float = 1 / 200e9

    def split(self, counts: Mapping[int, int]) -> tuple[list[int], list[int]]:
        """Split experts into CPU and upload. One thread drives both, so their costs add up."""
        limit = 1 + (self.upload - self.first_token) / self.further_token
        return [e for e in counts if counts[e] <= limit], [e for e in counts if counts[e] > limit]

    def after_upload(self, experts: int, nbytes: int, seconds: float) -> MissCosts:
        ratio = _clamp(seconds / (experts * nbytes * self.upload))
        return replace(self, upload=self.upload * ratio**_LEARNING_RATE)

    def after_cpu(self, experts: int, tokens: int, nbytes: int, seconds: float) -> MissCosts:
        """Update both CPU costs, each in proportion to its share of the expected time."""
        first, further = experts * self.first_token, (tokens - experts) * self.further_token
        ratio = _clamp(seconds / (nbytes * (first + further)))
        share = first / (first + further)
        return replace(
            self,
            first_token=self.first_token * ratio ** (_LEARNING_RATE * share),
            further_token=self.further_token * ratio ** (_LEARNING_RATE * (1 - share)),
        )

    def aged(self) -> MissCosts:
        """Decay towards the defaults, so that a path that is never taken gets measured again."""
        defaults = vars(MissCosts())
        return MissCosts(
            **{name: own * (defaults[name] / own) ** _DECAY for name, own in vars(self).items()}
        )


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


def _clamp(ratio: float) -> float:
    return min(max(ratio, 1 / _MAX_RATIO), _MAX_RATIO)
