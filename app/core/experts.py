"""The protocol of a place that experts come from."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

READ_DEADLINE = 60.0  # seconds, unless --expert-option deadline says otherwise


class ExpertKey(NamedTuple):
    layer: int
    expert: int


class StoreStatistics(NamedTuple):
    reads: int  # of whole experts
    bytes_read: int


class ExpertStore(Protocol):
    """Gives an expert's gate, up and down matrices, one after another, as the GGUF has them.

    Shards call it from their own threads, several at once, and never from the event loop.
    """

    def lease(self, keys: Sequence[ExpertKey]) -> Sequence[Future[memoryview]]:
        """Returns without waiting for anything slow. The bytes stay as they are until released,
        and leases of one key that overlap share one read. A failure is the future's exception."""

    def release(self, keys: Sequence[ExpertKey]) -> None:
        """Once for each lease, whether or not its read has ended or succeeded."""

    def prefetch(self, keys: Sequence[ExpertKey]) -> None:
        """A hint that these will be leased soon. It may be ignored."""

    def statistics(self) -> StoreStatistics:
        """The one call that the event loop makes, so it must be quick."""

    def close(self) -> None: ...
