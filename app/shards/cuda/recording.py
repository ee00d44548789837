"""A stage, bound to weights and state on a card, and ready to enqueue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.state import PAGE_ROWS, Capacity, State
from ...core.step import Step
from ...kernels import reference
from ...kernels.batch import Batch, Ints, make_batch
from ...kernels.cuda import table
from ...kernels.graph import Stage, parameters_of
from ...kernels.parameters import Parameter
from ...kernels.reference.binding import Arguments
from ...kernels.values import Op, Value
from .staging import widened

SLICE_LAUNCHES = 16  # about as many as take the host half a millisecond
_TORCH_LAUNCHES = 8  # of a typical operation without a tuned kernel
# A torch kernel that gathers history takes a few tokens at a time, fewer as the history grows.
_GATHER_TOKENS, _GATHER_AREA = 32, 1 << 18


@dataclass(frozen=True)
class StoredStack:
    """The operand of a layer whose experts come from the store."""

    layer: int


@dataclass
class Break:
    """An operation on such a stack. The host must learn its routing, and then set `result`."""

    op: Op
    kernel: Callable[..., Tensor | None]
    batch: Batch[Tensor]
    arguments: dict[str, Any]
    result: Tensor | None = None


Slices = Generator[Break | None, None, Tensor]  # pauses, and in the end the carry or the logits


@dataclass(frozen=True)
class _Call:
    op: Op
    kernel: Callable[..., Tensor | None]
    arguments: Arguments
    in_torch: bool
    last_reads: list[Op]  # results that nothing needs after it
    breaks: bool


class Recording:
    def __init__(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Any],
        states: Mapping[State, Tensor],
        tuned: bool,
    ) -> None:
        self.stage, self.capacity, self.states = stage, capacity, states
        self.input_width = sum(op.width for op in stage.inputs)
        self.output_width = sum(op.width for op in stage.outputs)
        self.needs_host = False  # some kernel waits for the card: no graphs, and not on the loop
        self.breaks: list[Op] = []  # not on the loop either, but with graphs in between
        self.eager_steps: Counter[object] = Counter()  # decode steps without a graph, by size
        self._calls: list[_Call] = []
        last_reader = {source: op for op in stage.ops for source in op.inputs if source.width}
        for op in stage.ops:
            in_torch = not (tuned and table.covers(op))
            kernel = table.torch_kernel_for(op) if in_torch else table.kernel_for(op)
            arguments = Arguments(op, capacity, weights.__getitem__, states.__getitem__)
            done = [s for s in set(op.inputs) - set(stage.outputs) if last_reader.get(s) is op]
            if breaks := any(isinstance(weights[p], StoredStack) for p in parameters_of(op)):
                self.breaks.append(op)
            self._calls.append(_Call(op, kernel, arguments, in_torch, done, breaks))
            self.needs_host |= in_torch and reference.needs_host(op)

    def batch(self, step: Step) -> Batch[Ints]:
        """Decoding gets page tables of full length, so that one graph serves every position."""
        longest = (pool.pages(self.capacity.sequence_tokens) for pool in self.capacity.pools)
        return widened(make_batch(step), max(longest, default=0) if is_decoding(step) else 0)

    def slices(self, batch: Batch[Tensor], carry: Tensor | None) -> Slices:
        """Enqueue on the current stream, pausing now and then, and at each break."""
        stage, launches = self.stage, 0
        results: dict[Op, Tensor] = {}
        if carry is not None:
            parts = carry.split([op.width for op in stage.inputs], 1)
            results = {op: part.contiguous() for op, part in zip(stage.inputs, parts, strict=True)}
        for call in self._calls:
            if call.op.per_output and not len(batch.outputs):
                continue
            made = []
            for rows, part in _parts(call, batch):
                arguments = call.arguments.given(partial(_read, results, rows))
                if call.breaks:
                    yield (pause := Break(call.op, call.kernel, part, arguments))
                    made.append(pause.result)
                else:
                    made.append(call.kernel(part, **arguments))
                launches += _TORCH_LAUNCHES if call.in_torch else 1
                if launches >= SLICE_LAUNCHES:
                    launches = 0
                    yield None
            if tensors := [tensor for tensor in made if tensor is not None]:
                results[call.op] = _joined(tensors, 0)
            for source in call.last_reads:
                del results[source]
        if stage.has_head and not len(batch.outputs):
            return torch.empty((0, self.output_width), device=batch.tokens.device)
        return _joined([results[op] for op in stage.outputs], 1)


def enqueue_segment(slices: Slices) -> Break | Tensor:
    """In one go, up to the next break or the end."""
    while True:
        try:
            if pause := next(slices):
                return pause
        except StopIteration as stop:
            result: Tensor = stop.value
            return result


def is_decoding(step: Step) -> bool:
    """With or without guesses."""
    return step.stage == "model" and all(
        len(span.tokens) == len(span.picks) == 1 + span.guesses for span in step.spans
    )


def _read(results: Mapping[Op, Tensor], rows: slice | None, value: Value) -> Tensor:
    whole = results[value.op] if rows is None else results[value.op][rows]
    return whole if value.width == value.op.width else whole.narrow(1, value.start, value.width)


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors, axis)


def _parts(call: _Call, batch: Batch[Tensor]) -> list[tuple[slice | None, Batch[Tensor]]]:
    if not (call.in_torch and reference.gathers_history(call.op)):
        return [(None, batch)]
    size = max(1, min(_GATHER_TOKENS, _GATHER_AREA // (batch.tables.shape[2] * PAGE_ROWS)))
    cuts = (slice(start, start + size) for start in range(0, len(batch.tokens), size))
    tokens, positions, spans = batch.tokens, batch.positions, batch.spans
    return [
        (cut, replace(batch, tokens=tokens[cut], positions=positions[cut], spans=spans[cut]))
        for cut in cuts
    ]
