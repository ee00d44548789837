"""What all shards share of a model's experts: their store, and how often each is used."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..core.errors import ExpertStoreError, LayershiftError
from ..core.protocols import READ_DEADLINE, ExpertKey, ExpertStore, StoreStatistics
from ..core.request import Json
from ..ir.graph import Graph
from ..ir.values import Stack

_MIN_HALF_LIFE = 32  # tokens
_MAX_STEP_TOKENS = 8  # a prefill chunk counts as this many, or it would flush the cache
_READ_BYTES = 8 << 20
_GRACE_SECONDS = 1

Counts = NDArray[np.int64]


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
        # The tokens after which a use counts half. The more experts, the rarer each one's uses, and
        # a cache that judged by one or two would follow noise.
        self._half_life = max(_MIN_HALF_LIFE, experts / 3)

    @classmethod
    def of(cls, graph: Graph) -> ExpertUsage:
        return cls(graph.layers, max((stack.count for stack in graph.stacks.values()), default=0))

    def remember(self, heat: Counts) -> None:
        """Start from an earlier run's counts, as if they were spread over one half-life."""
        self.heat[:] = heat
        with np.errstate(divide="ignore"):
            self.scores[:] = np.log2(
                heat * self._half_life / np.maximum(1, heat.max(1, keepdims=True))
            )

    def record(self, layer: int, experts: Counts, routed: Counts, tokens: int) -> None:
        """Record a step of one layer, in which `routed` tokens went to each of these experts."""
        self.record_layers(layer, layer, experts, routed, tokens)

    def record_layers(
        self, layers: Counts | int, rows: Counts | int, experts: Counts, routed: Counts, tokens: int
    ) -> None:
        """Record a step of several layers at once. `rows` has the layer of each of `experts`."""
        counted = min(tokens, _MAX_STEP_TOKENS)
        self._clock[layers] += counted / self._half_life
        uses = np.log2(routed * (counted / tokens)) + self._clock[rows]
        self.scores[rows, experts] = np.logaddexp2(self.scores[rows, experts], uses)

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
