"""A stage, ready to replay on the CPU. One recording serves every step shape."""

from __future__ import annotations

from itertools import groupby
from typing import Protocol

import numpy as np

from ..batch import Batch, Ints
from ..dequantize import Floats
from ..graph import Stage
from .calls import Calls, Team
from .operands import Operands


class Segment(Protocol):
    def run(self, batch: Batch[Ints]) -> None: ...


class Recording:
    def __init__(self, stage: Stage, operands: Operands, team: Team | None) -> None:
        """Without a team, every operation runs on its reference kernel."""
        self.stage, self.states = stage, operands.states
        self._inputs = [operands.results[op] for op in stage.inputs]
        self._outputs = [operands.results[op] for op in stage.outputs]
        self._segments: list[Segment] = []
        for tuned, ops in groupby(stage.ops, lambda op: team and not team.library.gaps(op)):
            if team and tuned:
                self._segments.append(Calls(list(ops), operands, team))
            else:
                from .fallback import Fallback  # torch takes seconds to import, so only if needed

                self._segments += [Fallback(op, operands, row_by_row=bool(team)) for op in ops]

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
