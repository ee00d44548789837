"""Experts that lie in a cache: computed in waves, and summed as if they had all been there."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ..batch import Batch, Ints
from ..dequantize import Floats
from ..values import Op
from .calls import Calls, Team
from .library import pointer
from .operands import Operands
from .weights import PANEL, CachedStack, HostStack, expert_struct


def count_visits(routing: Floats, experts: int) -> Any:
    chosen = routing[:, : routing.shape[1] // 2]
    return np.bincount(chosen.astype(np.intp).ravel(), minlength=experts)


def result_floats(op: Op, tokens: int) -> int:
    """Every visit's result is kept until the last wave."""
    return tokens * int(op.arguments["routing"].width) // 2 * (op.width + PANEL)


class Waves:
    """The segment of one operation whose experts are cached."""

    def __init__(self, op: Op, operands: Operands, team: Team, results: Floats) -> None:
        self._stack = operands.weights[op.arguments["stack"]]
        self._per_output, self._team = op.per_output, team
        self._routing = operands.columns(op.arguments["routing"])
        self._calls, self._results = Calls([op], operands, team), results
        (self._struct,) = self._calls.structs
        self._struct.results = pointer(team.library, "float", results)

    def run(self, batch: Batch[Ints]) -> None:
        stack, tokens = self._stack, len(batch.outputs if self._per_output else batch.tokens)
        assert isinstance(stack, CachedStack)
        if not tokens:
            return
        visits = count_visits(self._routing[:tokens], len(stack.addresses))
        with closing(stack.waves(visits, tokens, self._team.handle)) as waves:
            for wave, is_last in waves:
                stack.addresses.fill(0)
                for expert, slot in wave.items():
                    stack.addresses[expert] = slot.address
                self._struct.more_to_come = not is_last
                self._calls.run(batch)


def compute_on_host(
    op: Op,
    stack: HostStack,
    experts: Collection[int],
    x: Floats,
    routing: Floats,
    vectors: Mapping[str, Sequence[Floats | None]],
    team: Team,
) -> Floats:
    """The weighted sum over only these experts, for a shard that computes the others itself.

    `vectors` holds the operation's "scales" and "biases".
    """
    library, out = team.library, np.empty((len(x), op.width), np.float32)
    addresses = np.zeros_like(stack.addresses)
    addresses[list(experts)] = stack.addresses[list(experts)]
    results = np.zeros(result_floats(op, len(x)), np.float32)

    def value(rows: Floats) -> tuple[Any, int, int]:
        return pointer(library, "float", rows), rows.strides[0] // 4, rows.shape[1]

    fields = {
        "out": value(out),
        "x": value(x),
        "routing": value(routing),
        "stack": expert_struct(op.arguments["stack"], library, addresses),
        "activation": getattr(library.c, op.arguments["activation"].upper()),
        "limit": op.arguments["limit"],
        "results": pointer(library, "float", results),
    }
    for name, three in vectors.items():
        fields[name] = [
            library.ffi.NULL if v is None else pointer(library, "float", v) for v in three
        ]
    struct = library.ffi.new("struct experts *", fields)
    calls = library.ffi.new("struct call[]", [(library.kernel("experts"), struct, False)])
    team.replay(calls, library.ffi.new("struct batch *", {"token_count": len(x)}))
    return out
