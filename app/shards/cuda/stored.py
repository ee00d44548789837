"""A lane's layers whose experts come from the store. It all blocks: none of it is for the loop."""

from __future__ import annotations

import time
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from functools import partial

import numpy as np
from torch import Tensor

from ...kernels.cpu.experts import count_visits
from ...kernels.cuda.weights import bind_stack
from ...kernels.dequantize import Floats
from ..experts.cache import ExpertCache, Wave
from ..experts.host import HostStore
from ..experts.supply import Supply
from . import slots
from .host_misses import HostMisses
from .memory import Uploader
from .promotions import Promotions
from .recording import Break
from .slots import Slot
from .staging import Staging
from .streams import Streams


class StoredExperts:
    def __init__(self, supply: Supply, streams: Streams, tuned: bool, threads: int) -> None:
        self._supply, self._streams, self._tuned = supply, streams, tuned
        self._cache = ExpertCache(supply, partial(slots.allocate, streams.supplies))
        self._fill = partial(slots.fill, Uploader(streams.supplies))
        self._promotions = Promotions(self._cache, self._fill)
        self._host: HostMisses | None = None
        if isinstance(supply.store, HostStore) and supply.store.library:
            self._host = HostMisses(supply.store, threads)

    def add(self, layer: int, uploader: Uploader) -> None:
        """With an uploader of the caller's, so that steps do not queue behind it."""
        try:
            self._cache.add(layer, partial(slots.fill, uploader))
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

    def compute(self, pause: Break, staging: Staging) -> Tensor:
        """On the compute stream. `staging` is cleared of what the break before left there."""
        routing = self._learn_routing(pause, staging)
        with self._cache.lock, closing(self._sums(pause, routing, staging)) as sums:
            total = next(sums)
            for other in sums:
                total += other
        return total

    def _learn_routing(self, pause: Break, staging: Staging) -> Floats:
        routing = staging.download(pause.arguments["routing"])
        arrived = self._streams.compute.mark()
        with self._cache.lock:
            self._promotions.advance()
        arrived.synchronize()
        routing = routing.copy()
        staging.clear()
        return routing

    def _sums(
        self, pause: Break, routing: Floats, staging: Staging
    ) -> Generator[Tensor, None, None]:
        """The hits go first, so that the card is at work while the host sees to the misses."""
        layer, cache, host = pause.arguments["stack"].layer, self._cache, self._host
        visits = count_visits(routing, self._supply.stacks[layer].count)
        self._supply.usage.heat[layer, : len(visits)] += visits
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

    def _uploaded(self, pause: Break, misses: list[int], staging: Staging) -> Iterator[Tensor]:
        layer, started = pause.arguments["stack"].layer, time.perf_counter()
        with closing(self._cache.bring(layer, {}, misses, self._fill)) as waves:
            for wave, _ in waves:
                yield self._sum(pause, wave, staging)
        if self._host:
            self._streams.supplies.mark().synchronize()  # the time on the bus counts too
            nbytes = self._supply.stacks[layer].expert_bytes
            self._host.note_upload(len(misses), nbytes, time.perf_counter() - started)

    def _sum(self, pause: Break, wave: Wave[Slot], staging: Staging) -> Tensor:
        """Each wave has a table of its own, so none changes under a kernel that is queued."""
        stack = pause.op.arguments["stack"]
        experts = {expert: slot.data for expert, slot in wave.items()}
        addresses = np.zeros(stack.count, np.int64)
        addresses[list(experts)] = [data.data_ptr() for data in experts.values()]
        operand = bind_stack(stack, experts, staging.upload(addresses), self._tuned)
        with slots.reading(self._streams.compute, wave.values()):
            total = pause.kernel(pause.batch, **pause.arguments | {"stack": operand})
        assert total is not None
        return total
