"""What all shards know of a model's experts."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from ...core.errors import ExpertStoreError, LayershiftError
from ...core.experts import READ_DEADLINE, ExpertKey, ExpertStore
from ...kernels.parameters import Stack
from .usage import Counts, Usage

_READ_BYTES = 8 << 20
_GRACE_SECONDS = 1


@dataclass(frozen=True)
class Supply:
    stacks: Mapping[int, Stack]  # by layer
    usage: Usage
    slots: Mapping[int, int] = field(default_factory=dict)  # of each layer that uses the store
    store: ExpertStore | None = None
    name: str = "resident"
    deadline: float = READ_DEADLINE  # seconds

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
