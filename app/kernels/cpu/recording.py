"""A stage, ready to replay on the CPU. One recording serves every step shape."""

from __future__ import annotations

from itertools import groupby
from typing import Protocol

import numpy as np

from ..batch import Batch, Ints
from ..dequantize import Floats
from ..graph import Stage
from ..values import Op
from .calls import Calls, Team
from .experts import Waves, result_floats
from .memory import allocate
from .operands import Operands
from .weights import CachedStack


class Segment(Protocol):
    def run(self, batch: Batch[Ints]) -> None: ...


class Recording:
    def __init__(self, stage: Stage, operands: Operands, team: Team | None) -> None:
        """Without a team, every operation runs on its reference kernel."""
        self.stage, self.states = stage, operands.states
        self._inputs = [operands.results[op] for op in stage.inputs]
        self._outputs = [operands.results[op] for op in stage.outputs]
        self._segments: list[Segment] = []
        cached = [op for op in stage.ops if _is_cached(op, operands)]
        floats = (result_floats(op, operands.capacity.step_tokens) for op in cached)
        results = allocate(4 * max(floats, default=0)).view(np.float32)

        def kind(op: Op) -> str:
            if not team or not team.library.covers(op):
                return "torch"
            return "waves" if op in cached else "calls"

        for name, ops in groupby(stage.ops, kind):
            if not team or name == "torch":
                from .fallback import Fallback  # torch takes seconds to import, so only if needed

                self._segments += [Fallback(op, operands, row_by_row=bool(team)) for op in ops]
            elif name == "waves":
                self._segments += [Waves(op, operands, team, results) for op in ops]
            else:
                self._segments.append(Calls(list(ops), operands, team))

    def replay(self, batch: Batch[Ints], carry: Floats | None) -> Floats:
        """The carry for the next stage, or logits that last until the next replay."""
        rows, column = len(batch.tokens), 0
        for buffer in self._inputs:
            assert carry is not None
            buffer[:rows] = carry[:, column : column + buffer.shape[1]]
            column += buffer.shape[1]
        for segment in self._segments:
            segment.run(batch)
        if self.stage.has_head:
            return self._outputs[0][: len(batch.outputs)]
        return np.concatenate([buffer[:rows] for buffer in self._outputs], axis=1)


def _is_cached(op: Op, operands: Operands) -> bool:
    return op.name == "experts" and isinstance(operands.weights[op.arguments["stack"]], CachedStack)
