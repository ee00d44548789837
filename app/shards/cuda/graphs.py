"""A lane's decode steps as CUDA graphs, captured for each batch size once that size recurs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...core.batch import BatchArrays, Ints
from ...ir.values import Op
from . import runtime
from .memory import Staging, pack, unpack
from .runner import CudaRunner, GraphBreak, Slices, enqueue_segment
from .runtime import Streams, capture_lock

log = logging.getLogger("layershift")

MOST_GRAPHS = 64  # of one segment, and so the largest batch that has any
EAGER_STEPS = 2  # of a size before it is captured, so the steps after a move wait for no capture

Size = tuple[int, int]  # tokens and sequences; they differ where there are guesses


@dataclass(frozen=True)
class CapturedGraph:
    """A graph for each segment, and the buffers whose addresses they hold."""

    graphs: list[runtime.Graph]
    breaks: list[
        GraphBreak
    ]  # between them. Each one's `result` is where the next graph looks for it
    arrays: Tensor
    hidden: Tensor | None
    result: Tensor  # lasts until the next replay of any graph

    def replay(self, arrays: BatchArrays[Ints], hidden: Tensor | None, staging: Staging) -> Slices:
        staging.upload(pack(arrays), into=self.arrays)
        if self.hidden is not None and hidden is not None:
            self.hidden.copy_(hidden)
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

    runner: CudaRunner
    results: Tensor
    crossings: dict[tuple[str, int], Tensor]  # what passes a break, by its name and width
    by_size: dict[Size, CapturedGraph] = field(default_factory=dict)

    def segments(self, captured: CapturedGraph, slices: Slices) -> Iterator[None]:
        """Enqueue one at a time. All breaks and sizes pass values through the same buffers."""
        size = len(captured.result)
        while isinstance(reached := enqueue_segment(slices), GraphBreak):
            x, routing, result = (self.crossings[kind][:size] for kind in _crossing(reached.op))
            x.copy_(reached.arguments["x"])
            routing.copy_(reached.arguments["routing"])
            arguments = reached.arguments | {"x": x, "routing": routing}
            captured.breaks.append(replace(reached, arguments=arguments, result=result))
            yield
            reached.result = result.clone()  # it may be read after the next break too
        captured.result.copy_(reached)


class CudaGraphs:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._generation: _Generation | None = None
        self._has_failed = False

    async def find(self, runner: CudaRunner, arrays: BatchArrays[Ints]) -> CapturedGraph | None:
        """For a decode step. Capturing is part of the step, so never of a move's pause."""
        size = len(arrays.tokens), len(arrays.slots)
        if self._has_failed or runner.needs_host or size[0] > MOST_GRAPHS:
            return None
        if captured := self._current(runner).get(size):
            return captured
        if size[0] > size[1] and len(self._current(runner)) >= MOST_GRAPHS:
            return None
        runner.eager_steps[size] += 1
        if runner.eager_steps[size] <= EAGER_STEPS or not capture_lock().admits_capture:
            return None
        async with capture_lock().alone():
            # That thread did the warm-up, so it has its cuBLAS handle: none can be made now.
            await self._streams.background_thread.run(lambda: self._try_capture(runner, arrays))
        return self._current(runner).get(size)

    def forget(self, things: list[object]) -> None:
        """Destroy the graphs if their recording is among these."""
        if self._generation and any(thing is self._generation.runner for thing in things):
            self.clear()

    def clear(self) -> None:
        self._generation = None

    def _current(self, runner: CudaRunner) -> dict[Size, CapturedGraph]:
        """Another recording's graphs would run other layers, or point at freed memory."""
        generation = self._generation
        return generation.by_size if generation and generation.runner is runner else {}

    def _try_capture(self, runner: CudaRunner, arrays: BatchArrays[Ints]) -> None:
        streams = self._streams
        try:
            with runtime.translate_errors(streams.gpu), streams.compute.current():
                self._capture(runner, arrays)
        except Exception as error:
            self._has_failed = True
            self.clear()
            log.warning(
                "cuda:%d could not capture a graph, so it decodes without, more slowly: %s.",
                streams.gpu,
                runtime.first_line(error),
            )

    def _capture(self, runner: CudaRunner, arrays: BatchArrays[Ints]) -> None:
        stream, size = self._streams.compute, len(arrays.tokens)

        def floats(rows: int, width: int) -> Tensor:
            return torch.empty((rows, width), dtype=torch.float32, device=stream.device)

        if not self._generation or self._generation.runner is not runner:
            self.clear()
            rows = max(size, min(MOST_GRAPHS, runner.capacity.step_outputs))
            kinds = {kind for op in runner.breaks for kind in _crossing(op)}
            crossings = {(name, width): floats(rows, width) for name, width in kinds}
            results = floats(rows, runner.output_width)
            self._generation = _Generation(runner, results, crossings)
        generation = self._generation
        packed = torch.empty(len(pack(arrays)), dtype=torch.int32, device=stream.device)
        hidden = floats(size, runner.input_width) if runner.input_width else None
        captured = CapturedGraph([], [], packed, hidden, generation.results[:size])
        segments = generation.segments(captured, runner.slices(unpack(packed, arrays), hidden))
        beside = next((other.graphs[0] for other in generation.by_size.values()), None)
        for _ in range(len(runner.breaks) + 1):
            beside = stream.capture(lambda: next(segments, None), beside)
            captured.graphs.append(beside)
        generation.by_size[size, len(arrays.slots)] = captured


def _crossing(op: Op) -> list[tuple[str, int]]:
    return [("x", op.width), ("routing", op.arguments["routing"].width), ("result", op.width)]
