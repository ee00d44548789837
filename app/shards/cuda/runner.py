"""Runs a compiled stage on a GPU eagerly, kernel by kernel. graphs.py captures these launches."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.batch import (
    MAIN,
    Batch,
    BatchArrays,
    Ints,
    SamplingMetadata,
    ScheduledChunk,
    to_arrays,
)
from ...core.kv_spec import NO_PAGE, PAGE_ROWS, Capacity, StateSpec
from ...core.request import Sampling
from ...ir.graph import Stage, parameters_of, states_of
from ...ir.values import Op, Parameter, Stack, Value
from ...kernels import registry
from ...kernels.cuda import launch
from ...kernels.cuda.weights import DeviceStack, bind_stack
from ...kernels.reference.operands import Arguments
from ...sampling.gpu_sampler import start_sampling
from . import memory, runtime
from .memory import Staging, pad_block_tables

log = logging.getLogger("layershift")

SLICE_LAUNCHES = 16  # kernel launches between yields: about half a millisecond of host time
_TORCH_LAUNCHES = 8  # of a typical operation without a tuned kernel
# A torch kernel that gathers KV takes a few tokens at a time, and fewer as the context grows.
_GATHER_TOKENS, _GATHER_AREA = 32, 1 << 18
_WARM_UP_SAMPLING = (  # one for each path through the sampler
    SamplingMetadata(Sampling(), logprobs=1, recent=[0], offsets={0: 1.0}),
    SamplingMetadata(Sampling(temperature=0)),
    SamplingMetadata(Sampling(top_k=0)),
)


@dataclass(frozen=True)
class OffloadedStack:
    """Stands in for the weights of a layer whose experts come from the expert store."""

    layer: int


@dataclass
class GraphBreak:
    """An operation on offloaded experts. The host reads its routing, and then sets `result`."""

    op: Op
    kernel: Callable[..., Tensor | None]
    arrays: BatchArrays[Tensor]
    arguments: dict[str, Any]
    result: Tensor | None = None


Slices = Generator[GraphBreak | None, None, Tensor]  # returns the hidden states or the logits


@dataclass(frozen=True)
class _KernelCall:
    op: Op
    kernel: Callable[..., Tensor | None]
    arguments: Arguments
    in_torch: bool
    last_reads: list[Op]  # results that nothing needs after it
    breaks: bool


class CudaRunner:
    """A stage with a kernel for each operation, bound to its weights and state on one GPU."""

    def __init__(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Any],
        states: Mapping[StateSpec, Tensor],
        tuned: bool,
    ) -> None:
        self.stage, self.capacity, self.states = stage, capacity, states
        self.input_width = sum(op.width for op in stage.inputs)
        self.output_width = sum(op.width for op in stage.outputs)
        self.needs_host = False  # a kernel syncs, so it runs in a thread and without CUDA graphs
        self.breaks: list[Op] = []  # these need a thread too, but CUDA graphs run between them
        self.eager_steps: Counter[object] = Counter()  # decode steps without a graph, by size
        self._calls: list[_KernelCall] = []
        last_reader = {source: op for op in stage.ops for source in op.inputs if source.width}
        for op in stage.ops:
            in_torch = not (tuned and registry.has_triton_kernel(op))
            kernel = registry.gpu_fallback(op) if in_torch else registry.gpu_kernel(op)
            arguments = Arguments(op, capacity, weights.__getitem__, states.__getitem__)
            done = [s for s in set(op.inputs) - set(stage.outputs) if last_reader.get(s) is op]
            if breaks := any(isinstance(weights[p], OffloadedStack) for p in parameters_of(op)):
                self.breaks.append(op)
            self._calls.append(_KernelCall(op, kernel, arguments, in_torch, done, breaks))
            self.needs_host |= in_torch and registry.entry(op).needs_host

    def arrays(self, batch: Batch) -> BatchArrays[Ints]:
        """Build a batch's arrays. Decode pads its block tables, so one graph fits any position."""
        longest = (pool.pages(self.capacity.sequence_tokens) for pool in self.capacity.pools)
        return pad_block_tables(
            to_arrays(batch), max(longest, default=0) if is_decoding(batch) else 0
        )

    def slices(self, arrays: BatchArrays[Tensor], hidden: Tensor | None) -> Slices:
        """Enqueue the stage on the current stream. Yields every few launches and at each break."""
        stage, launches = self.stage, 0
        results: dict[Op, Tensor] = {}
        if hidden is not None:
            parts = hidden.split([op.width for op in stage.inputs], 1)
            results = {op: part.contiguous() for op, part in zip(stage.inputs, parts, strict=True)}
        for call in self._calls:
            if call.op.per_output and not len(arrays.outputs):
                continue
            outputs = []
            for rows, part in _split_tokens(call, arrays):
                arguments = call.arguments.given(partial(_read, results, rows))
                if call.breaks:
                    yield (graph_break := GraphBreak(call.op, call.kernel, part, arguments))
                    outputs.append(graph_break.result)
                else:
                    outputs.append(call.kernel(part, **arguments))
                launches += _TORCH_LAUNCHES if call.in_torch else 1
                if launches >= SLICE_LAUNCHES:
                    launches = 0
                    yield None
            if tensors := [tensor for tensor in outputs if tensor is not None]:
                results[call.op] = _concat(tensors, 0)
            for source in call.last_reads:
                del results[source]
        if stage.has_head and not len(arrays.outputs):
            return torch.empty((0, self.output_width), device=arrays.tokens.device)
        return _concat([results[op] for op in stage.outputs], 1)


def enqueue_segment(slices: Slices) -> GraphBreak | Tensor:
    """Enqueue without pausing, up to the next graph break or the end of the stage."""
    while True:
        try:
            if graph_break := next(slices):
                return graph_break
        except StopIteration as stop:
            result: Tensor = stop.value
            return result


def is_decoding(batch: Batch) -> bool:
    """Whether every chunk is one decode token, with or without draft tokens."""
    return batch.stage == MAIN and all(
        len(chunk.input) == len(chunk.sampling) == 1 + len(chunk.draft) for chunk in batch.chunks
    )


def _read(results: Mapping[Op, Tensor], rows: slice | None, value: Value) -> Tensor:
    whole = results[value.op] if rows is None else results[value.op][rows]
    return whole if value.width == value.op.width else whole.narrow(1, value.start, value.width)


def _concat(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors, axis)


def _split_tokens(
    call: _KernelCall, arrays: BatchArrays[Tensor]
) -> list[tuple[slice | None, BatchArrays[Tensor]]]:
    if not (call.in_torch and registry.entry(call.op).gathers_kv):
        return [(None, arrays)]
    size = max(1, min(_GATHER_TOKENS, _GATHER_AREA // (arrays.tables.shape[2] * PAGE_ROWS)))
    cuts = (slice(start, start + size) for start in range(0, len(arrays.tokens), size))
    tokens, positions, chunks = arrays.tokens, arrays.positions, arrays.chunks
    return [
        (cut, replace(arrays, tokens=tokens[cut], positions=positions[cut], chunks=chunks[cut]))
        for cut in cuts
    ]


def triton_works(stream: runtime.Stream) -> bool:
    """Self-test Triton, which may be missing, lack a C compiler, or not support this GPU."""
    staging, numbers = Staging(stream.device), np.arange(64, dtype=np.float32)[None]
    x = staging.upload(numbers) + 0  # outside the `try`, so that Triton is not blamed for torch
    arrays = to_arrays(Batch((ScheduledChunk(0, slot=0, start=0, input=[0], tables=()),)))
    try:
        with runtime.translate_errors(stream.gpu):
            add = registry.gpu_kernel(Op("add", {}, 64, per_output=False))
            total = add(staging.upload_batch(arrays), x=x, y=x)
            assert total is not None
            found = staging.download(total)
            stream.record().synchronize()
        if np.array_equal(found, 2 * numbers):
            return True
        problem = "a test kernel gave wrong numbers"
    except Exception as error:
        problem = runtime.first_line(error)
    log.warning(
        "Triton does not work on cuda:%d (%s), so torch computes there, far more slowly. "
        "Triton needs a C compiler and Python's headers.",
        stream.gpu,
        problem,
    )
    return False


def warm_up(
    stream: runtime.Stream,
    stage: Stage,
    capacity: Capacity,
    weights: Mapping[Parameter, Any],
    tuned: bool,
) -> None:
    """Compile and load kernels, which takes seconds. It uses dummy state: the real one is live."""
    staging = Staging(stream.device)
    with stream.current():
        states = {
            state: memory.allocate(stream, 1, state.unit_bytes(capacity.cache_type))
            for state in {state for op in stage.ops for state in states_of(op)}
        }
        waves: dict[Parameter, DeviceStack] = {
            stack: _empty_wave(stack, stream.device, tuned)
            for stack, operand in weights.items()
            if isinstance(stack, Stack) and isinstance(operand, OffloadedStack)
        }
        runner = CudaRunner(stage, capacity, {**weights, **waves}, states, tuned)
        try:
            counts = launch.WARM_UP_TOKENS if tuned else (1,)
            for tokens in {min(count, capacity.step_tokens) for count in counts}:
                _run_dummy_batch(runner, tokens, staging, stream.device)
        finally:
            stream.record().synchronize()


def _empty_wave(stack: Stack, device: torch.device, tuned: bool) -> DeviceStack:
    """A wave without experts. It launches the usual kernels, but touches no store or cache."""
    return bind_stack(stack, {}, torch.zeros(stack.count, dtype=torch.int64, device=device), tuned)


def _run_dummy_batch(
    runner: CudaRunner, tokens: int, staging: Staging, device: torch.device
) -> None:
    tables = tuple([NO_PAGE] * pool.pages(tokens) for pool in runner.capacity.pools)
    metadata = _WARM_UP_SAMPLING[:1] * min(tokens, runner.capacity.step_outputs)
    chunk = ScheduledChunk(0, slot=0, start=0, input=[0] * tokens, tables=tables, sampling=metadata)
    arrays, width = runner.arrays(Batch((chunk,))), runner.input_width
    hidden = torch.zeros((tokens, width), dtype=torch.float32, device=device) if width else None
    result = enqueue_segment(runner.slices(staging.upload_batch(arrays), hidden))
    assert isinstance(result, torch.Tensor)
    if runner.stage.has_head:
        for meta in _WARM_UP_SAMPLING:
            start_sampling(result[:1], [meta], staging)
