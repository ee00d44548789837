"""Steps to run a case on, and how to compare what comes out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.request import Sampling
from ...core.state import PAGE_ROWS, Capacity, Rows
from ...core.step import Pick, Span, Step
from ..dequantize import Floats
from ..graph import Graph
from .cases import VOCABULARY


def make_steps(
    graph: Graph, lengths: Sequence[int], chunks: Sequence[int], cache_type: str = "f32"
) -> tuple[list[Step], Capacity]:
    """Sequences of these lengths, fed in turn in chunks of these sizes, on scattered pages."""
    random = np.random.default_rng(1)
    pools = tuple({state.pool for state in graph.states if isinstance(state, Rows)})
    each = -(-max(lengths) // PAGE_ROWS)
    pages = (1 + random.permutation(each * len(lengths))).reshape(len(lengths), each).tolist()
    tokens = [random.integers(VOCABULARY, size=length).tolist() for length in lengths]
    steps: list[Step] = []
    start = 0
    while start < max(lengths):
        end = start + chunks[len(steps) % len(chunks)]
        parts = {number: ids[start:end] for number, ids in enumerate(tokens) if ids[start:]}
        spans = (
            Span(n, n, start, ids, (pages[n],) * len(pools), (Pick(Sampling()),) * len(ids))
            for n, ids in parts.items()
        )
        steps.append(Step(tuple(spans)))
        start = end
    most, count = max(step.token_count for step in steps), 1 + each * len(lengths)
    sizes = len(lengths), sum(lengths), max(lengths), most, most
    return steps, Capacity(pools, (count,) * len(pools), *sizes, cache_type)


def in_order(steps: Sequence[Step], results: Sequence[Floats]) -> Floats:
    """Every step's result rows, sorted by sequence and position."""
    places = [(s.sequence, p) for step in steps for s in step.spans for p in range(s.start, s.end)]
    return np.concatenate(results)[sorted(range(len(places)), key=places.__getitem__)]


def relative_errors(got: Floats, expected: Floats) -> Floats:
    errors: Floats = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return errors
