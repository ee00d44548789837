"""CUDA graph capture and replay. A decode batch size is captured once it has recurred."""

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

MAX_GRAPHS = 64  # for each segment; also the most tokens in a captured batch
EAGER_STEPS = 2  # of each size before its capture, so no capture delays the steps after a move

Size = tuple[int, int]  # tokens and sequences; they differ where there are draft tokens


class CudaGraphs:
    """Decides when to capture, and owns one backend's CUDA graphs. A failure ends all capture."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._graph_set: _GraphSet | None = None
        self._has_failed = False

    async def find(self, runner: CudaRunner, arrays: BatchArrays[Ints]) -> CapturedGraph | None:
        """Find a decode step's graph, or capture it: in the step, never in a move's pause."""
        size = len(arrays.tokens), len(arrays.slots)
        if self._has_failed or runner.needs_host or size[0] > MAX_GRAPHS:
            return None
        if captured := self._current(runner).get(size):
            return captured
        if size[0] > size[1] and len(self._current(runner)) >= MAX_GRAPHS:
            return None
        runner.eager_steps[size] += 1
        if runner.eager_steps[size] <= EAGER_STEPS or not capture_lock().admits_capture:
            return None
        async with capture_lock().exclusive():
            # The warm-up gave that thread a cuBLAS handle. None can be created during a capture.
            await self._streams.background_thread.run(lambda: self._try_capture(runner, arrays))
        return self._current(runner).get(size)

    def forget(self, objects: list[object]) -> None:
        """Destroy the graphs if their runner is among these objects."""
        if self._graph_set and any(each is self._graph_set.runner for each in objects):
            self.clear()

    def clear(self) -> None:
        self._graph_set = None

    def _current(self, runner: CudaRunner) -> dict[Size, CapturedGraph]:
        """This runner's graphs. Another's would run other layers, or point at freed memory."""
        graph_set = self._graph_set
        return graph_set.by_size if graph_set and graph_set.runner is runner else {}

    def _try_capture(self, runner: CudaRunner, arrays: BatchArrays[Ints]) -> None:
        streams = self._streams
        try:
            with runtime.translate_errors(streams.gpu), streams.compute.current():
                self._capture(runner, arrays)
        except Exception as error:
            self._has_failed = True
            self.clear()
            log.warning(
                "cuda:%d could not capture a graph, so it decodes eagerly, which is slower: %s.",
                streams.gpu,
                runtime.first_line(error),
            )

    def _capture(self, runner: CudaRunner, arrays: BatchArrays[Ints]) -> None:
        stream, size = self._streams.compute, len(arrays.tokens)

        def floats(rows: int, width: int) -> Tensor:
            return torch.empty((rows, width), dtype=torch.float32, device=stream.device)

        if not self._graph_set or self._graph_set.runner is not runner:
            self.clear()
            rows = max(size, min(MAX_GRAPHS, runner.capacity.step_outputs))
            kinds = {kind for op in runner.breaks for kind in _break_values(op)}
            break_buffers = {(name, width): floats(rows, width) for name, width in kinds}
            results = floats(rows, runner.output_width)
            self._graph_set = _GraphSet(runner, results, break_buffers)
        graph_set = self._graph_set
        packed = torch.empty(len(pack(arrays)), dtype=torch.int32, device=stream.device)
        hidden = floats(size, runner.input_width) if runner.input_width else None
        captured = CapturedGraph([], [], packed, hidden, graph_set.results[:size])
        segments = graph_set.segments(captured, runner.slices(unpack(packed, arrays), hidden))
        sibling = next((other.graphs[0] for other in graph_set.by_size.values()), None)
        for _ in range(len(runner.breaks) + 1):
            sibling = stream.capture(lambda: next(segments, None), sibling)
            captured.graphs.append(sibling)
        graph_set.by_size[size, len(arrays.slots)] = captured


@dataclass(frozen=True)
class CapturedGraph:
    """One batch size's CUDA graphs, one for each segment, and the static buffers that they use."""

    graphs: list[runtime.Graph]
    breaks: list[GraphBreak]  # between the graphs; the next graph reads each one's `result`
    arrays: Tensor
    hidden: Tensor | None
    result: Tensor  # valid until the next replay of any graph

    def replay(self, arrays: BatchArrays[Ints], hidden: Tensor | None, staging: Staging) -> Slices:
        staging.upload(pack(arrays), into=self.arrays)
        if self.hidden is not None and hidden is not None:
            self.hidden.copy_(hidden)
        self.graphs[0].replay()
        for static, graph in zip(self.breaks, self.graphs[1:], strict=True):
            yield (graph_break := replace(static, result=None))
            assert static.result is not None and graph_break.result is not None
            static.result.copy_(graph_break.result)
            graph.replay()
        return self.result


@dataclass
class _GraphSet:
    """All CUDA graphs of one runner, which they keep alive. They share a memory pool, and
    destroying one can free the others' cuBLAS workspace, so they are destroyed together."""

    runner: CudaRunner
    results: Tensor
    break_buffers: dict[tuple[str, int], Tensor]  # by the value's name and width
    by_size: dict[Size, CapturedGraph] = field(default_factory=dict)

    def segments(self, captured: CapturedGraph, slices: Slices) -> Iterator[None]:
        """Enqueue one segment for each `next`. All breaks and sizes share the same buffers."""
        size = len(captured.result)
        while isinstance(end := enqueue_segment(slices), GraphBreak):
            x, routing, result = (self.break_buffers[kind][:size] for kind in _break_values(end.op))
            x.copy_(end.arguments["x"])
            routing.copy_(end.arguments["routing"])
            arguments = end.arguments | {"x": x, "routing": routing}
            captured.breaks.append(replace(end, arguments=arguments, result=result))
            yield
            end.result = result.clone()  # it may be read after the next break too
        captured.result.copy_(end)


def _break_values(op: Op) -> list[tuple[str, int]]:
    return [("x", op.width), ("routing", op.arguments["routing"].width), ("result", op.width)]
