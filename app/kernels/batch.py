"""A step as arrays: all that differs between two replays of a recording."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..core.state import NO_PAGE, Slot, State
from ..core.step import Step

A = TypeVar("A")
B = TypeVar("B")
Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Batch(Generic[A]):
    tokens: A  # [token]: ids
    positions: A  # [token]
    spans: A  # [token]: which span it belongs to
    starts: A  # [span + 1]: each span's first token
    slots: A  # [span]
    outputs: A  # the tokens whose logits are wanted
    tables: A  # [pool, span, page]

    def map(self, convert: Callable[[A], B]) -> Batch[B]:
        return Batch(*(convert(getattr(self, field.name)) for field in fields(self)))


def make_batch(step: Step) -> Batch[Ints]:
    width = max((len(table) for span in step.spans for table in span.tables), default=0)
    shape = len(step.spans[0].tables), len(step.spans), max(1, width)
    tables = np.full(shape, NO_PAGE, np.int32)
    tokens: list[int] = []
    positions: list[int] = []
    spans: list[int] = []
    outputs: list[int] = []
    starts = [0]
    for index, span in enumerate(step.spans):
        tokens += span.tokens
        positions += range(span.start, span.end)
        spans += [index] * len(span.tokens)
        outputs += range(len(tokens) - len(span.picks), len(tokens))
        starts.append(len(tokens))
        for pool, table in enumerate(span.tables):
            tables[pool, index, : len(table)] = table
    slots = [span.slot for span in step.spans]
    arrays = (np.array(a, np.int32) for a in (tokens, positions, spans, starts, slots, outputs))
    return Batch(*arrays, tables)  # type: ignore[call-arg]


def copies(step: Step, buffers: Mapping[State, A]) -> Iterator[tuple[A, int, int]]:
    """A step's copies, as (buffer, source unit, target unit)."""
    for pool, source, target in step.copies:
        for state, buffer in buffers.items():
            if state.pool == pool and not (isinstance(state, Slot) and state.is_log):
                yield buffer, source, target


def one_token(batch: Batch[Ints], row: int) -> Batch[Ints]:
    """The batch that one token would have on its own."""
    span, token = batch.spans[row], slice(row, row + 1)
    zero, starts = np.zeros(1, np.int32), np.arange(2, dtype=np.int32)
    slots, tables = batch.slots[span : span + 1], batch.tables[:, span : span + 1]
    return Batch(batch.tokens[token], batch.positions[token], zero, starts, slots, zero, tables)
