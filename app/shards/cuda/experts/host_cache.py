"""A GPU's cache of the `host` store's experts. It changes between steps, and stalls none.

Kernels find an expert through a table on the GPU. An expert leaves the table before its slot is
written, and enters it only once its upload has ended, so the compute stream never waits for one.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....core.concurrency import ThreadPool
from ....kernels.cpu.weights import HostStack
from ....kernels.cuda.weights import DeviceStack, bind_stack, expert_room
from ...expert_slots import ABSENT, SlotTable
from ...expert_source import Counts, ExpertSource
from .. import memory, runtime
from ..memory import Staging
from ..runtime import Streams
from .costs import SplitCosts
from .host_memory import HostMemory, upload_experts

log = logging.getLogger("layershift")

_PROMOTION_MARGIN = 1.0  # in log2: twice the evicted expert's use, or the two would thrash
# The share of a step's time for which promotions may use the link, and so the host's memory.
LINK_SHARE = 0.25
_MAX_PROMOTIONS = 64  # after a step


class Upload(NamedTuple):
    layer: int
    expert: int
    slot: Tensor


class HostExpertCache:
    """Owns the slots, the table on the GPU, and the promotions of hot experts.

    Only the holder of the backend's enqueue lock may change it, and `fill` changes nothing.
    """

    def __init__(
        self, source: ExpertSource, host: HostMemory, streams: Streams, costs: SplitCosts
    ) -> None:
        self.source, self._host, self._streams, self._costs = source, host, streams, costs
        self.table = SlotTable[Tensor](source)
        self._stacks: dict[int, HostStack] = {}  # of the layers that are here
        layers, experts = source.usage.heat.shape
        # [layer, expert]. Rows are aligned alike, or Triton would compile again for every other.
        self.addresses: Counts = np.zeros((layers, experts + experts % 2), np.int64)
        self._device_addresses, self.routed = (
            torch.zeros(self.addresses.shape, dtype=torch.int64, device=streams.compute.device)
            for _ in range(2)
        )
        self._is_stale = False  # the table has changed since `addresses` were published
        self._slot_addresses: Counts = np.zeros(1, np.int64)  # by place, then 0 for ABSENT
        self._places: dict[int, int] = {}  # by address
        self._by_address: dict[int, Tensor] = {}
        self._promoting: tuple[list[Upload], Future[float]] | None = None
        self._thread = ThreadPool(f"cuda:{streams.gpu} promotions")

    def fill(self, layer: int, count: int) -> tuple[HostStack, list[Upload]]:
        """Allocate a layer's slots and upload its hottest experts, in a background job."""
        stack, stream = self.source.stacks[layer], self._streams.background
        host, staging = self._host.pin(layer, stream.gpu), Staging(stream.device)
        slots = memory.allocate(stream, count, expert_room(stack)).unbind() if count else ()
        scores = self.source.usage.scores[layer, : stack.count]
        hottest = np.argsort(-scores, kind="stable")[:count].tolist()
        try:
            upload_experts(stack, host, hottest, slots[: len(hottest)], staging)
        finally:
            stream.record().synchronize()
        self._count(layer, len(hottest))
        experts = hottest + [ABSENT] * (count - len(hottest))
        return host, [Upload(layer, *pair) for pair in zip(experts, slots, strict=True)]

    def add(self, layer: int, host: HostStack, filled: Sequence[Upload]) -> None:
        self._stacks[layer] = host
        experts = [upload.expert for upload in filled if upload.expert != ABSENT]
        self.table.drop_experts([layer])
        places = self.table.add(layer, [upload.slot for upload in filled])
        self.table.put(places[: len(experts)], layer, experts)
        self._index_slots()

    def drop_slots(self, layers: Collection[int]) -> list[Tensor]:
        """Drop these layers' slots. The caller holds them until the steps in flight have ended."""
        dropped = self.table.drop_slots(layers)
        self._index_slots()
        return dropped

    def retain(self, layers: Collection[int]) -> list[Tensor]:
        """Drop the experts and slots of other layers, as `drop_slots` does."""
        leaving = self._stacks.keys() - set(layers)
        self._stacks = {layer: own for layer, own in self._stacks.items() if layer in layers}
        self.table.drop_experts(leaving)
        return self.drop_slots(leaving)

    def forget(self, slots: list[Tensor]) -> None:
        """Free dropped slots that no step uses any more."""
        while slots:
            del self._by_address[slots.pop().data_ptr()]

    def lend(self) -> Iterator[Tensor]:
        """Yield slots for a step to use as it likes, and evict each one's expert as it is taken.

        Neighbours in memory follow each other, so that experts of any size fit their sum. The
        emptiest allocations come first.
        """
        table = self.table
        runs = [places for layer in self._stacks if len(places := table.brought_by(layer))]
        for places in sorted(runs, key=lambda own: np.isfinite(table.scores(own)).mean()):
            for at in places[:, None]:
                table.evict(at)
                self._is_stale = True
                yield table.slots[at[0]]

    @property
    def room(self) -> int:
        """The bytes of all slots."""
        return sum(slot.nbytes for slot in self.table.slots)

    def publish(self, staging: Staging) -> None:
        """Bring the GPU's table up to date, for the steps that are enqueued from now on."""
        if self._is_stale:
            self.addresses = np.zeros_like(self.addresses)  # earlier steps still refer to the old
            places = self.table.places
            self.addresses[:, : places.shape[1]] = self._slot_addresses[places]
            staging.upload(self.addresses, into=self._device_addresses)
            self._is_stale = False

    def bind(self, layer: int) -> DeviceStack:
        """Make a kernel's operand of whichever of the layer's experts are cached when it runs."""
        stack = self.source.stacks[layer]
        addresses = self._device_addresses[layer, : stack.count]
        bound = bind_stack(stack, self._by_address, addresses, tuned=True)
        return replace(bound, heat=self.routed[layer])

    def upload(self, uploads: Sequence[Upload], staging: Staging) -> None:
        """Enqueue uploads on the current stream."""
        for layer, own in groupby(uploads, lambda upload: upload.layer):
            _, experts, slots = zip(*own, strict=True)
            stack, host = self.source.stacks[layer], self._host.store.stacks[layer]
            upload_experts(stack, host, experts, slots, staging)
            self._count(layer, len(experts))

    def nbytes(self, uploads: Sequence[Upload]) -> int:
        return sum(self.source.stacks[upload.layer].expert_bytes for upload in uploads)

    def evict_for_promotions(self, step_seconds: float) -> list[Upload]:
        """Choose experts that are hotter than cached ones, unless some are on their way."""
        self.end_promotions(wait=False)
        budget = LINK_SHARE * step_seconds / self._costs.upload
        return self._choose_promotions(budget) if budget and not self._promoting else []

    def promote(self, uploads: list[Upload], unread: runtime.Event) -> Future[float]:
        """Start the uploads, which begin after `unread` and may outlast the step in hand."""
        self._promoting = uploads, self._thread.submit(self._run_promotions, uploads, unread)
        return self._promoting[1]

    def end_promotions(self, wait: bool) -> None:
        """Add the promoted experts to the table, if they have arrived. A failure adds none."""
        if not self._promoting or not (wait or self._promoting[1].done()):
            return
        (uploads, done), self._promoting = self._promoting, None
        if error := done.exception():
            log.warning("cuda:%d could not cache some experts: %s.", self._streams.gpu, error)
            return
        self._costs.record_upload(self.nbytes(uploads), done.result())
        table = self.table
        for layer, expert, slot in uploads:
            at = self._places.get(slot.data_ptr())  # its slot or its layer may have left
            if at is not None and layer in self._stacks and table.places[layer, expert] == ABSENT:
                table.put(np.array([at]), layer, [expert])
        self._is_stale = True

    def close(self) -> None:
        self.end_promotions(wait=True)
        self._thread.shutdown()
        self.forget(self.retain(()))

    def _choose_promotions(self, budget: float) -> list[Upload]:
        table, stacks, uploads = self.table, self.source.stacks, list[Upload]()
        by_form: dict[str, list[int]] = {}
        for layer in self._stacks:
            by_form.setdefault(stacks[layer].form, []).append(layer)
        for layers in by_form.values():
            share = budget * len(layers) / len(self._stacks) // stacks[layers[0]].expert_bytes
            victims = table.coldest(layers[0], int(min(max(1, share), _MAX_PROMOTIONS)))
            bars = table.scores(victims) + _PROMOTION_MARGIN
            scores = self.source.usage.scores[layers]
            is_candidate = (table.places[layers] == ABSENT) & (scores > bars.min(initial=np.inf))
            rows, experts = is_candidate.nonzero()
            # The hottest takes the coldest's slot, and so on, for as long as that is a gain.
            best = np.argsort(-scores[rows, experts], kind="stable")[: len(victims)]
            best = best[scores[rows[best], experts[best]] > bars[: len(best)]]
            table.evict(victims := victims[: len(best)])
            chosen = zip(rows[best].tolist(), experts[best].tolist(), victims.tolist(), strict=True)
            uploads += [Upload(layers[row], expert, table.slots[at]) for row, expert, at in chosen]
        self._is_stale |= bool(uploads)
        return sorted(uploads, key=lambda upload: upload.layer)

    def _run_promotions(self, uploads: list[Upload], unread: runtime.Event) -> float:
        """Upload on the copy stream, wait for that, and return the seconds that it took."""
        stream = self._streams.experts
        with runtime.translate_errors(stream.gpu), stream.current():
            staging = Staging(stream.device)
            stream.wait(unread)
            started = stream.record(timed=True)
            try:
                self.upload(uploads, staging)
            finally:
                (ended := stream.record(timed=True)).synchronize()
            return float(started.elapsed_time(ended)) / 1000

    def _index_slots(self) -> None:
        addresses = [slot.data_ptr() for slot in self.table.slots]
        self._slot_addresses = np.array([*addresses, 0], np.int64)
        self._places = {address: at for at, address in enumerate(addresses)}
        self._by_address.update(zip(addresses, self.table.slots, strict=True))
        self._is_stale = True

    def _count(self, layer: int, experts: int) -> None:
        self._host.store.count_uploads(experts, experts * self.source.stacks[layer].expert_bytes)
