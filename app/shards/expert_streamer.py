"""Computes a CPU shard's misses straight from the page cache, without giving them slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.protocols import ExpertKey
from ..kernels.cpu.library import Library, pointer
from ..kernels.cpu.weights import ExpertSlot, StreamedStack, Waves, fill_slots
from ..stores.experts.local import DiskStore
from .expert_cache import ExpertCache
from .expert_slots import ABSENT
from .expert_source import Counts

# Filling a slot costs more than a hit saves, so a miss must be clearly hotter than what it evicts.
_MARGIN = 0.6  # in scores, which are logarithms: 1.5 times the uses
_ADMISSION_TOKENS = 4  # between two looks for such misses, once the cache is full
_ADMITTED_BYTES = 128 << 20  # at a time, so that an empty cache delays no token for long
_FEW_TOKENS = 8  # a step of more can afford to settle at every layer


class ExpertStreamer:
    """Runs the graph breaks of a CPU shard whose store is `disk`.

    The kernel streams each miss from the file, beside the hits. An expert that it cannot read
    without waiting comes through the cache, as from any store. The rest waits for the step's end,
    where one pass serves all layers: checking the file, counting uses, and caching hot misses.
    """

    def __init__(self, cache: ExpertCache[ExpertSlot], store: DiskStore, library: Library) -> None:
        self._cache, self._store, self._library = cache, store, library
        self._source, self._usage = cache.source, cache.source.usage
        shape = self._usage.heat.shape  # [layer, expert]
        self._addresses = np.zeros(shape, np.uintp)  # 0 for an expert that is not cached
        self._slot_addresses = np.zeros(1, np.uintp)
        self._seen = -1, -1  # the cache's `resizes` and `loads`, when those two were made
        # The layers that have run and are not yet settled, and what the kernel left for them.
        self._tokens: dict[int, int] = {}
        self._routed, self._is_unread = np.zeros(shape, np.int64), np.zeros(shape, bool)
        self._nanoseconds = 0
        # Since the last admission.
        self._has_missed, self._waiting_tokens = np.zeros(shape, bool), 0
        self._has_room = self._may_wait = self._reads_ahead = False

    def operand(self, layer: int) -> StreamedStack:
        places, streaming = self._store.places(layer), self._library.ffi.new("struct streaming *")
        streaming.places = pointer(self._library, "struct place", places)
        streaming.is_unread = pointer(self._library, "uint8_t", self._is_unread[layer])
        waves = partial(self._waves, layer, streaming)
        return StreamedStack(streaming, places, self._addresses[layer], self._routed[layer], waves)

    @contextmanager
    def step(self, tokens: int, team: Any) -> Iterator[None]:
        """Enclose a step, whose results may be used only if this exits without an error."""
        self._may_wait, self._reads_ahead = self._store.may_wait(), False
        try:
            yield
        finally:
            self._settle()
        self._waiting_tokens += tokens
        if self._has_room or self._waiting_tokens >= _ADMISSION_TOKENS:
            self._admit(team)

    def _waves(
        self, layer: int, streaming: Any, stream: Callable[[], None], tokens: int, team: Any
    ) -> Waves:
        cache = self._cache
        with cache.lock:
            if self._seen != (cache.resizes, cache.loads):
                self._update_addresses()
            if self._reads_ahead:
                cache.prefetch_after(layer)
            streaming.may_wait = self._may_wait
            stream()
            self._tokens[layer] = tokens
            self._nanoseconds += streaming.nanoseconds
            if streaming.unread:
                yield from self._load_unread(layer, tokens, team)
            elif tokens > _FEW_TOKENS:
                self._settle()

    def _update_addresses(self) -> None:
        self._settle()  # it tells hits from misses by the old addresses
        cache = self._cache
        if self._seen[0] != cache.resizes:  # the last address serves the place ABSENT
            self._slot_addresses = np.array([*(s.address for s in cache.table.slots), 0], np.uintp)
        self._addresses[:] = self._slot_addresses[cache.table.places]
        self._has_room = int(np.count_nonzero(self._addresses)) < len(cache.table.slots)
        self._seen = cache.resizes, cache.loads

    def _load_unread(self, layer: int, tokens: int, team: Any) -> Waves:
        if not self._reads_ahead and self._cache.wants_most(self._routed[layer], tokens):
            self._reads_ahead = True  # the next layers are likely to be on the disk too
            self._cache.prefetch_after(layer)
        self._settle()  # the scores decide what is evicted
        experts = np.flatnonzero(self._is_unread[layer]).tolist()
        fill = partial(fill_slots, self._library, team)
        yield from self._cache.load_misses(layer, {}, experts, fill)

    def _settle(self) -> None:
        """Count the layers that have run, and raise if what they read may not be the model's."""
        pending, self._tokens = self._tokens, {}
        seconds, self._nanoseconds = self._nanoseconds / 1e9, 0
        if not pending:
            return
        layers = np.array(list(pending))
        is_read = self._count(layers, list(pending.values())) & ~self._is_unread[layers]
        reads = dict(zip(pending, is_read.sum(axis=1).tolist(), strict=True))
        if not self._store.confirm(reads, seconds if self._may_wait else None):
            for layer, row in zip(pending, is_read, strict=True):
                self._verify(layer, np.flatnonzero(row).tolist())
        self._may_wait = self._store.may_wait()

    def _count(self, layers: Counts, tokens: list[int]) -> NDArray[np.bool_]:
        """Record these layers' uses, and return which of their experts were misses."""
        usage, routed = self._usage, self._routed[layers]
        self._routed[layers] = 0
        is_wanted = routed > 0
        is_miss: NDArray[np.bool_] = is_wanted & (self._addresses[layers] == 0)
        usage.heat[layers] += routed
        usage.hits[layers] += (is_wanted ^ is_miss).sum(axis=1)
        usage.misses[layers] += is_miss.sum(axis=1)
        self._has_missed[layers] |= is_miss
        for count in set(tokens):  # a layer after the last attention may see only the outputs
            own = np.equal(tokens, count)
            rows, experts = (is_wanted & own[:, None]).nonzero()
            usage.record_layers(layers[own], layers[rows], experts, routed[rows, experts], count)
        return is_miss

    def _verify(self, layer: int, experts: list[int]) -> None:
        """Have the store check experts against their hashes, after the file's stamp has changed."""
        keys = [ExpertKey(layer, expert) for expert in experts]
        doubtful = [key.expert for key in keys if not self._store.is_unchanged(key)]
        with closing(self._source.batches(layer, doubtful, len(doubtful))) as batches:
            for _, reads in batches:
                for read in reads:
                    self._source.bytes_of(layer, read)

    def _admit(self, team: Any) -> None:
        """Give slots to the recent misses that are hotter than the coldest cached experts."""
        fill = partial(fill_slots, self._library, team)
        with self._cache.lock:
            missed = np.flatnonzero(self._has_missed & (self._cache.table.places == ABSENT))
            self._has_missed[:], self._waiting_tokens = False, 0
            for layer, experts in self._worth_slots(missed).items():
                for _ in self._cache.load_misses(layer, {}, experts, fill):
                    pass

    def _worth_slots(self, missed: Counts) -> dict[int, list[int]]:
        """Pair the hottest misses with the coldest slots, and list by layer the misses that win."""
        table, scores = self._cache.table, self._usage.scores
        missed = missed[np.argsort(-scores.take(missed), kind="stable")]
        winners: dict[int, list[int]] = {}
        rivals: dict[str, list[float]] = {}  # the scores in each form's slots, the coldest last
        room = _ADMITTED_BYTES
        for flat, score in zip(missed.tolist(), scores.take(missed).tolist(), strict=True):
            layer, expert = divmod(flat, scores.shape[1])
            stack = self._source.stacks[layer]
            if (coldest := rivals.get(stack.form)) is None:
                held = np.sort(table.scores(table.usable(layer)))[: len(missed)]
                coldest = rivals[stack.form] = held[::-1].tolist()
            if coldest and score > coldest[-1] + _MARGIN:
                coldest.pop()
                winners.setdefault(layer, []).append(expert)
                if (room := room - stack.expert_bytes) <= 0:
                    break
        return winners
