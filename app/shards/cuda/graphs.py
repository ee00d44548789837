"""A lane's decode steps as CUDA graphs, captured for each batch size once that size recurs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...kernels.batch import Batch, Ints
from ...kernels.values import Op
from . import driver, faults
from .gate import gate
from .recording import Break, Recording, Slices, enqueue_segment
from .staging import Staging, pack, unpack
from .streams import Streams

log = logging.getLogger("layershift")

MOST_GRAPHS = 64  # of one segment, and so the largest batch that has any
EAGER_STEPS = 2  # of a size before it is captured, so the steps after a move wait for no capture

Size = tuple[int, int]  # tokens and sequences; they differ where there are guesses


@dataclass(frozen=True)
class Captured:
    """A graph for each segment, and the buffers whose addresses they hold."""

    graphs: list[driver.Graph]
    breaks: list[Break]  # between them. Each one's `result` is where the next graph looks for it
    batch: Tensor
    carry: Tensor | None
    result: Tensor  # lasts until the next replay of any graph

    def replay(self, batch: Batch[Ints], carry: Tensor | None, staging: Staging) -> Slices:
        staging.upload(pack(batch), into=self.batch)
        if self.carry is not None and carry is not None:
            self.carry.copy_(carry)
        self.graphs[0].replay()
        for fixed, graph in zip(self.breaks, self.graphs[1:], strict=True):
            yield (pause := replace(fixed, result=None))
            assert fixed.result is not None and pause.result is not None
            fixed.result.copy_(pause.result)
            graph.replay()
        return self.result


@dataclass
class _Generation:
    """The graphs of one recording, which they keep alive. They share their scratch memory, and
    destroying one can free the others' cuBLAS workspace, so they only ever go together."""

    recording: Recording
    results: Tensor
    crossings: dict[tuple[str, int], Tensor]  # what passes a break, by its name and width
    by_size: dict[Size, Captured] = field(default_factory=dict)

    def segments(self, captured: Captured, slices: Slices) -> Iterator[None]:
        """Enqueue one at a time. All breaks and sizes pass values through the same buffers."""
        size = len(captured.result)
        while isinstance(reached := enqueue_segment(slices), Break):
            x, routing, result = (self.crossings[kind][:size] for kind in _crossing(reached.op))
            x.copy_(reached.arguments["x"])
            routing.copy_(reached.arguments["routing"])
            arguments = reached.arguments | {"x": x, "routing": routing}
            captured.breaks.append(replace(reached, arguments=arguments, result=result))
            yield
            reached.result = result.clone()  # it may be read after the next break too
        captured.result.copy_(reached)


class Graphs:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._generation: _Generation | None = None
        self._has_failed = False

    async def find(self, recording: Recording, batch: Batch[Ints]) -> Captured | None:
        """For a decode step. Capturing is part of the step, so never of a move's pause."""
        size = len(batch.tokens), len(batch.slots)
        if self._has_failed or recording.needs_host or size[0] > MOST_GRAPHS:
            return None
        if captured := self._current(recording).get(size):
            return captured
        if size[0] > size[1] and len(self._current(recording)) >= MOST_GRAPHS:
            return None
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

    def _current(self, recording: Recording) -> dict[Size, Captured]:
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
            rows = max(size, min(MOST_GRAPHS, recording.capacity.step_outputs))
            kinds = {kind for op in recording.breaks for kind in _crossing(op)}
            crossings = {(name, width): floats(rows, width) for name, width in kinds}
            results = floats(rows, recording.output_width)
            self._generation = _Generation(recording, results, crossings)
        generation = self._generation
        packed = torch.empty(len(pack(batch)), dtype=torch.int32, device=stream.device)
        carry = floats(size, recording.input_width) if recording.input_width else None
        captured = Captured([], [], packed, carry, generation.results[:size])
        segments = generation.segments(captured, recording.slices(unpack(packed, batch), carry))
        beside = next((other.graphs[0] for other in generation.by_size.values()), None)
        for _ in range(len(recording.breaks) + 1):
            beside = stream.capture(lambda: next(segments, None), beside)
            captured.graphs.append(beside)
        generation.by_size[size, len(batch.slots)] = captured


def _crossing(op: Op) -> list[tuple[str, int]]:
    return [("x", op.width), ("routing", op.arguments["routing"].width), ("result", op.width)]
