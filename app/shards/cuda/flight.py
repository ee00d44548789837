"""One step on one lane: enqueued without waiting for the card, and held until it has ended."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from ...core.request import Token
from ...core.step import Step
from ...decoding.device_sampler import start_choosing
from ...kernels.batch import copies
from ...kernels.dequantize import Floats
from . import driver, faults
from .carry import CudaCarry, receive
from .graphs import Captured, Graphs
from .links import Links
from .recording import SLICE_LAUNCHES, Break, Recording, is_decoding
from .staging import Staging
from .stored import StoredExperts
from .streams import Streams

# The driver's queue holds about a thousand launches. One more would block the loop.
_SLICES_AHEAD = 16


class Flight:
    def __init__(
        self,
        streams: Streams,
        links: Links,
        stored: StoredExperts | None,
        recording: Recording,
        step: Step,
        carry: CudaCarry | Floats | None,
    ) -> None:
        self._streams, self._links, self._stored = streams, links, stored
        self._recording, self._step, self._carry = recording, step, carry
        self._batch, self._staging = recording.batch(step), Staging(streams.compute.device)
        self._since_break = Staging(streams.compute.device)
        self._captured: Captured | None = None
        self._finish: Callable[[], list[Token]] = list
        self.handed_on: CudaCarry | None = None  # once enqueued, unless the stage has the head

    async def find_graph(self, graphs: Graphs) -> None:
        if is_decoding(self._step):
            self._captured = await graphs.find(self._recording, self._batch)

    async def enqueue(self) -> None:
        """If it fails, it waits for what it did enqueue, since that still uses its buffers."""
        streams = self._streams
        try:
            if self._recording.needs_host or self._recording.breaks:
                await streams.step_thread.submit(self._enqueue_at_once)
            else:
                await self._enqueue_in_slices()
        except Exception:
            with faults.translated(streams.gpu):
                await streams.drain(streams.compute)
            self._release()
            del self._recording  # a thread's error may keep this flight alive, in a cycle
            raise

    async def land(self) -> tuple[list[Token], float]:
        """Its tokens, and the seconds that the card spent on it."""
        await self._streams.reached(self._streams.compute, self._ended)
        try:
            return self._finish(), self._started.elapsed_time(self._ended) / 1000
        finally:
            self._release()

    def _release(self) -> None:
        """Now, inside the gate: freeing pinned memory is a CUDA call too."""
        self._finish, self._captured = list, None
        self._staging.clear()
        self._since_break.clear()

    def _enqueue_at_once(self) -> None:
        with faults.translated(self._streams.gpu), self._streams.compute.current():
            for pause in filter(None, self._slices()):
                assert self._stored
                pause.result = self._stored.compute(pause, self._since_break)

    async def _enqueue_in_slices(self) -> None:
        streams, slices = self._streams, self._slices()
        marks: deque[driver.Event] = deque()
        while True:
            with faults.translated(streams.gpu), streams.compute.current():
                if next(slices, "ended"):
                    return
                marks.append(streams.compute.mark())
                oldest = marks.popleft() if len(marks) > _SLICES_AHEAD else None
                behind = None if oldest is None or oldest.query() else oldest
            await (asyncio.sleep(0) if behind is None else streams.reached(streams.compute, behind))

    def _slices(self) -> Iterator[Break | None]:
        streams, staging, carry = self._streams, self._staging, None
        if self._carry is not None:
            carry = receive(self._carry, streams, self._links, staging)
        self._started = streams.compute.mark(timed=True)  # after the wait for the shard before
        to_copy = copies(self._step, self._recording.states)
        for launches, (buffer, source, target) in enumerate(to_copy, 1):
            buffer[target].copy_(buffer[source])
            if launches % SLICE_LAUNCHES == 0:
                yield None
        if self._captured:
            result = yield from self._captured.replay(self._batch, carry, staging)
        else:
            result = yield from self._recording.slices(staging.upload_batch(self._batch), carry)
        if self._recording.stage.has_head:
            self._finish = start_choosing(result, self._step.picks, staging)
        elif self._captured:
            result = result.clone()  # the next replay may come before the next shard has read it
        self._ended = streams.compute.mark(timed=True)
        if not self._recording.stage.has_head:
            self.handed_on = CudaCarry(result, self._ended, streams)
