"""Where in host memory a stage's results, weights and state lie."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ...core.state import Capacity, State
from ..dequantize import Bytes, Floats
from ..graph import Stage
from ..parameters import Parameter, Stack
from ..values import Op, Value
from .memory import allocate
from .weights import Loaded


class Operands:
    """Holds all the memory that a recording points into."""

    def __init__(
        self,
        stage: Stage,
        capacity: Capacity,
        weights: Mapping[Parameter, Loaded],
        states: Mapping[State, Bytes],  # [unit, byte]
        heat: Mapping[Stack, NDArray[np.int64]] | None = None,  # where to count each expert's use
    ) -> None:
        self.capacity, self.weights, self.states = capacity, weights, states
        self.heat = heat or {}
        numbers, shapes = stage.buffers
        buffers = [self._buffer(op) for op in shapes]
        self.results = {op: buffers[number] for op, number in numbers.items()}

    def columns(self, value: Value) -> Floats:
        return self.results[value.op][:, value.start : value.start + value.width]

    def _buffer(self, op: Op) -> Floats:
        rows = self.capacity.step_outputs if op.per_output else self.capacity.step_tokens
        # An odd number of cache lines a row keeps one column of many rows out of one cache set.
        stride = (-(-op.width // 16) | 1) * 16
        return allocate(4 * rows * stride).view(np.float32).reshape(rows, stride)[:, : op.width]
