"""How slow work tells whoever is watching.

What it takes to predict a step's time: its load, each layer's work, and a device's speed.

A shard, as the scheduler sees it: awaitable calls with plain arguments.

A sequence's state away from any device, and the protocol of a place that keeps it.

The protocol of a place that experts come from.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from .batch import Batch, BatchLoad
from .devices import DeviceSpeed, LinkCost
from .sequence import CacheKey

# What is being done ("Downloading x.gguf"), bytes done, bytes in all. Called from any thread.
Progress = Callable[[str, int, int], None]
Units = tuple[int, Sequence[int]]  # a state's index in the footprint, and pages or slots of it
EXPIRY_DAYS = 30  # without use, after which an automatic snapshot leaves the disk
READ_DEADLINE = 60.0  # seconds, unless --expert-option deadline says otherwise


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` of a caller who is not watching."""


class StepTiming(NamedTuple):
    """One step on one shard."""

    load: BatchLoad
    layers: range
    seconds: float
    own_seconds: float  # less the time that other programs had the core, where that is known


class Shard(Protocol):
    """It can be ready for several ranges of layers at once, and each step names its own. So
    committing a move is the scheduler's own business, and cannot half succeed."""

    @property
    def kernels(self) -> str:
        """Their name: "reference", or that of tuned ones."""

    @property
    def link(self) -> LinkCost | None:
        """As measured lately. None on this machine."""

    @property
    def problem(self) -> str | None:
        """Why it is lost, if it is. Calls then raise `ShardLostError`, until `reconnect` succeeds."""

    def reconnect(self) -> None:
        """Start to look for it in the background, if it is lost. It comes back empty."""

    async def receive(self, layer: int) -> None:
        """Before `load`: bring a layer's bytes to its machine, for however long that takes."""

    async def load(self, layer: int) -> None:
        """Bring in a layer's weights, and make room for its state."""

    async def prepare(self, layers: range) -> None:
        """Get ready to run layers that are loaded. Like `load`, it does nothing a second time."""

    async def retain(self, layers: range) -> None:
        """Give back all that these layers do not need."""

    def execute(self, layers: range, batch: Batch, hidden: Any) -> Awaitable[Any]:
        """Queue a step. Steps run, and end, in the order of these calls.

        The result is the next shard's carry or, after the last layer, a `Token` for each pick.
        """

    async def read_state(self, wanted: Sequence[Units]) -> Sequence[memoryview]:
        """A copy. Units that a step writes meanwhile may come out torn."""

    async def write_state(self, wanted: Sequence[Units], data: Sequence[memoryview]) -> None: ...

    async def measure(self, most_bytes: int) -> DeviceSpeed:
        """Probe its device, with no more memory than this. It needs no layers."""

    def take_timings(self) -> Sequence[StepTiming]:
        """Of the steps that have ended since the last call."""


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
    def cache_key(self) -> CacheKey:
        return CacheKey(self.scope, self.tokens)

    @cached_property
    def nbytes(self) -> int:
        return len(self.tokens) + sum(self.sections.values())


class Origin(NamedTuple):
    """What computes a snapshot's state: the weights, the graph and the kernels."""

    digest: str
    format_1_since: float  # a format 1 file, which has no origin, is trusted if made after this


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
