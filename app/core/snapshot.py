"""A sequence's state away from any device, and the protocol of a place that keeps it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

EXPIRY_DAYS = 30  # without use, after which an automatic snapshot leaves the disk


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What is known of one without reading its state. It never changes."""

    key: str  # 16 random hex digits
    tokens: bytes  # little-endian uint32
    checkpoints: tuple[int, ...]  # the token counts at which every layer can resume
    essential: int  # another that resumes this many of its tokens makes it needless
    sections: Mapping[str, int]  # bytes, by name. A reader ignores names that it does not know
    created: float  # seconds since the epoch
    name: str | None = None  # it is pinned under this
    scope: str = ""  # only sequences of this scope reuse it, unless it is pinned

    @property
    def token_count(self) -> int:
        return len(self.tokens) // 4

    @cached_property
    def nbytes(self) -> int:
        return len(self.tokens) + sum(self.sections.values())


class SnapshotStore(Protocol):
    """The snapshots of one model and cache type. Calls may block, and come from several threads.

    They raise `SnapshotError`, and never return bytes other than those written.
    """

    budget: int  # bytes

    def snapshots(self) -> Sequence[Snapshot]:
        """All that it has now, the least recently written or read first."""

    def is_reusable(self, snapshot: Snapshot) -> bool:
        """Whether the weights and the code now in use would compute the same state."""

    def write(self, snapshot: Snapshot, sections: Mapping[str, memoryview]) -> None:
        """All or nothing. It may keep the views, and may drop unpinned snapshots for room."""

    def read(self, snapshot: Snapshot, section: str, start: int, stop: int) -> memoryview:
        """Those bytes of a section."""

    def remove(self, snapshot: Snapshot) -> None:
        """One that is gone already is no error."""
