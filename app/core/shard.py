"""A shard, as the scheduler sees it: awaitable calls with plain arguments."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import Any, Protocol

from .speed import Link, Speed, Timing
from .step import Step

Units = tuple[int, Sequence[int]]  # a state's index in the footprint, and pages or slots of it


class Shard(Protocol):
    """It can be ready for several ranges of layers at once, and each step names its own. So
    committing a move is the scheduler's own business, and cannot half succeed."""

    @property
    def kernels(self) -> str:
        """Their name: "reference", or that of tuned ones."""

    @property
    def link(self) -> Link | None:
        """As measured lately. None on this machine."""

    @property
    def problem(self) -> str | None:
        """Why it is lost, if it is. Calls then raise `ShardLostError`, until `seek` succeeds."""

    def seek(self) -> None:
        """Start to look for it in the background, if it is lost. It comes back empty."""

    async def receive(self, layer: int) -> None:
        """Before `load`: bring a layer's bytes to its machine, for however long that takes."""

    async def load(self, layer: int) -> None:
        """Bring in a layer's weights, and make room for its state."""

    async def prepare(self, layers: range) -> None:
        """Get ready to run layers that are loaded. Like `load`, it does nothing a second time."""

    async def retain(self, layers: range) -> None:
        """Give back all that these layers do not need."""

    def run(self, layers: range, step: Step, carry: Any) -> Awaitable[Any]:
        """Queue a step. Steps run, and end, in the order of these calls.

        The result is the next shard's carry or, after the last layer, a `Token` for each pick.
        """

    async def read_state(self, wanted: Sequence[Units]) -> Sequence[memoryview]:
        """A copy. Units that a step writes meanwhile may come out torn."""

    async def write_state(self, wanted: Sequence[Units], data: Sequence[memoryview]) -> None: ...

    async def measure(self, most_bytes: int) -> Speed:
        """Probe its device, with no more memory than this. It needs no layers."""

    def take_timings(self) -> Sequence[Timing]:
        """Of the steps that have ended since the last call."""
