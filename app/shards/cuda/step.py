"""One step on one GPU: a batch is enqueued without blocking, and held until it has ended."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from ...core.batch import Batch, copies
from ...core.request import Token
from ...kernels.dequantize import Floats
from ...sampling.gpu_sampler import start_sampling
from . import runtime
from .experts import OffloadedExperts
from .graphs import CapturedGraph, CudaGraphs
from .memory import Staging
from .p2p import CudaHiddenStates, PeerLinks, receive
from .runner import SLICE_LAUNCHES, CudaRunner, GraphBreak, is_decoding
from .runtime import Streams

# The driver's queue holds about a thousand launches. One more would block the loop.
_SLICES_AHEAD = 16


class InFlightBatch:
    """A batch on a GPU. It owns the staging buffers, which must outlive the queued work."""

    def __init__(
        self,
        streams: Streams,
        links: PeerLinks,
        offloaded: OffloadedExperts | None,
        runner: CudaRunner,
        batch: Batch,
        hidden: CudaHiddenStates | Floats | None,
    ) -> None:
        self._streams, self._links, self._offloaded = streams, links, offloaded
        self._runner, self._batch, self._hidden = runner, batch, hidden
        self._arrays, self._staging = runner.arrays(batch), Staging(streams.compute.device)
        self._break_staging = Staging(streams.compute.device)
        self._captured: CapturedGraph | None = None
        self._finish: Callable[[], list[Token]] = list
        self.output: CudaHiddenStates | None = None  # once enqueued, if the stage has no head

    async def find_graph(self, graphs: CudaGraphs) -> None:
        if is_decoding(self._batch):
            self._captured = await graphs.find(self._runner, self._arrays)

    async def enqueue(self) -> None:
        """Enqueue the batch. On failure, wait for what is queued, which still uses its buffers."""
        streams = self._streams
        try:
            if self._runner.needs_host or self._runner.breaks:
                await streams.step_thread.run(self._enqueue_at_once)
            else:
                await self._enqueue_in_slices()
        except Exception:
            with runtime.translate_errors(streams.gpu):
                await streams.drain(streams.compute)
            self._release()
            del self._runner  # a thread's error may keep this object alive, in a cycle
            raise

    async def wait(self) -> tuple[list[Token], float]:
        """Wait for the batch. Returns its tokens, and the seconds that the GPU spent on it."""
        await self._streams.wait_for(self._streams.compute, self._ended)
        try:
            return self._finish(), self._started.elapsed_time(self._ended) / 1000
        finally:
            self._release()

    def _release(self) -> None:
        """Free the buffers under the capture lock, since freeing pinned memory is a CUDA call."""
        self._finish, self._captured = list, None
        self._staging.clear()
        self._break_staging.clear()

    def _enqueue_at_once(self) -> None:
        with runtime.translate_errors(self._streams.gpu), self._streams.compute.current():
            for graph_break in filter(None, self._slices()):
                assert self._offloaded
                graph_break.result = self._offloaded.compute(graph_break, self._break_staging)

    async def _enqueue_in_slices(self) -> None:
        streams, slices = self._streams, self._slices()
        events: deque[runtime.Event] = deque()
        while True:
            with runtime.translate_errors(streams.gpu), streams.compute.current():
                if next(slices, "ended"):
                    return
                events.append(streams.compute.record())
                oldest = events.popleft() if len(events) > _SLICES_AHEAD else None
                behind = None if oldest is None or oldest.query() else oldest
            await (
                asyncio.sleep(0) if behind is None else streams.wait_for(streams.compute, behind)
            )

    def _slices(self) -> Iterator[GraphBreak | None]:
        streams, staging, hidden = self._streams, self._staging, None
        if self._hidden is not None:
            hidden = receive(self._hidden, streams, self._links, staging)
        self._started = streams.compute.record(timed=True)  # after the previous shard
        to_copy = copies(self._batch, self._runner.states)
        for launches, (buffer, source, target) in enumerate(to_copy, 1):
            buffer[target].copy_(buffer[source])
            if launches % SLICE_LAUNCHES == 0:
                yield None
        if self._captured:
            result = yield from self._captured.replay(self._arrays, hidden, staging)
        else:
            result = yield from self._runner.slices(staging.upload_batch(self._arrays), hidden)
        if self._runner.stage.has_head:
            self._finish = start_sampling(result, self._batch.sampling, staging)
        elif self._captured:
            result = result.clone()  # the next replay may come before the next shard has read it
        self._ended = streams.compute.record(timed=True)
        if not self._runner.stage.has_head:
            self.output = CudaHiddenStates(result, self._ended, streams)
