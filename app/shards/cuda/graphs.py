"""A lane's decode steps as CUDA graphs: one for each batch size, captured once that size recurs."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...kernels.batch import Batch, Ints
from . import driver, faults
from .gate import gate
from .recording import Recording
from .staging import Staging, pack, unpack
from .streams import Streams

log = logging.getLogger("layershift")

MOST_GRAPHS = 64  # and so the largest batch that has one
EAGER_STEPS = 2  # of a size before it is captured, so the steps after a move wait for no capture


@dataclass(frozen=True)
class Captured:
    """A graph, and the buffers whose addresses it holds."""

    graph: driver.Graph
    batch: Tensor
    carry: Tensor | None
    result: Tensor  # lasts until the next replay of any graph

    def replay(self, batch: Batch[Ints], carry: Tensor | None, staging: Staging) -> Tensor:
        staging.upload(pack(batch), into=self.batch)
        if self.carry is not None and carry is not None:
            self.carry.copy_(carry)
        self.graph.replay()
        return self.result


@dataclass
class _Generation:
    """The graphs of one recording, which they keep alive. They share their scratch memory, and
    destroying one can free the others' cuBLAS workspace, so they only ever go together."""

    recording: Recording
    results: Tensor
    by_size: dict[int, Captured] = field(default_factory=dict)


class Graphs:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._generation: _Generation | None = None
        self._has_failed = False

    async def find(self, recording: Recording, batch: Batch[Ints]) -> Captured | None:
        """For a decode step. Capturing is part of the step, so never of a move's pause."""
        size = len(batch.tokens)
        if self._has_failed or recording.needs_host or size > MOST_GRAPHS:
            return None
        if captured := self._current(recording).get(size):
            return captured
        recording.eager_steps[size] += 1
        if recording.eager_steps[size] <= EAGER_STEPS or not gate().admits_capture:
            return None
        async with gate().alone():
            # That thread did the warm-up, so it has its cuBLAS handle: none can be made now.
            await self._streams.chore_thread.submit(lambda: self._try_capture(recording, batch))
        return self._current(recording).get(size)

    def forget(self, things: list[object]) -> None:
        """Destroy the graphs if their recording is among these."""
        if self._generation and any(thing is self._generation.recording for thing in things):
            self.clear()

    def clear(self) -> None:
        self._generation = None

    def _current(self, recording: Recording) -> dict[int, Captured]:
        """Another recording's graphs would run other layers, or point at freed memory."""
        generation = self._generation
        return generation.by_size if generation and generation.recording is recording else {}

    def _try_capture(self, recording: Recording, batch: Batch[Ints]) -> None:
        streams = self._streams
        try:
            with faults.translated(streams.gpu), streams.compute.current():
                self._capture(recording, batch)
        except Exception as error:
            self._has_failed = True
            self.clear()
            log.warning(
                "cuda:%d could not capture a graph, so it decodes without, more slowly: %s.",
                streams.gpu,
                faults.first_line(error),
            )

    def _capture(self, recording: Recording, batch: Batch[Ints]) -> None:
        stream, size = self._streams.compute, len(batch.tokens)

        def floats(rows: int, width: int) -> Tensor:
            return torch.empty((rows, width), dtype=torch.float32, device=stream.device)

        if not self._generation or self._generation.recording is not recording:
            self.clear()
            rows = max(size, min(MOST_GRAPHS, recording.capacity.sequences))
            self._generation = _Generation(recording, floats(rows, recording.output_width))
        by_size, result = self._generation.by_size, self._generation.results[:size]
        packed = torch.empty(len(pack(batch)), dtype=torch.int32, device=stream.device)
        carry = floats(size, recording.input_width) if recording.input_width else None
        graph = stream.capture(
            lambda: result.copy_(recording.enqueue(unpack(packed, batch), carry)),
            beside=next((captured.graph for captured in by_size.values()), None),
        )
        by_size[size] = Captured(graph, packed, carry, result)
