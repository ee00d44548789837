"""An operation run by its reference kernel, on the same memory as the tuned ones."""

from __future__ import annotations

from typing import Any

import torch

from ...core.state import Rows, Slot
from .. import reference
from ..batch import Batch, Ints, one_token
from ..parameters import Matrix, Stack, Vector
from ..reference.operands import Paged, Table
from ..values import Op, Value
from .operands import Operands
from .weights import HostMatrix, HostStack

_DTYPES = {"f16": torch.float16, "f32": torch.float32}
# Their bits never depend on the batch, and they would be far slower a token at a time.
_WHOLE_BATCH = ("embed", "outputs", "matmul")


class Fallback:
    def __init__(self, op: Op, operands: Operands, row_by_row: bool) -> None:
        """Among tuned kernels it goes `row_by_row`, to keep the batch out of the bits."""
        self._op, self._operands, self._row_by_row = op, operands, row_by_row
        self._kernel = reference.kernel_for(op)
        arguments = {name: self._operand(argument) for name, argument in op.arguments.items()}
        self._values = {
            name: arguments.pop(name)
            for name, argument in op.arguments.items()
            if isinstance(argument, Value) and argument.width
        }
        self._constants = arguments
        self._out = torch.from_numpy(operands.results[op]) if op.width else None

    def run(self, batch: Batch[Ints]) -> None:
        op = self._op
        rows = len(batch.outputs if op.per_output else batch.tokens)
        if self._row_by_row and op.name not in _WHOLE_BATCH:
            for row in range(rows):
                alone = one_token(batch, batch.outputs[row] if op.per_output else row)
                self._run(alone, slice(row, row + 1), slice(row, row + 1))
        elif rows:
            self._run(
                batch, slice(len(batch.tokens) if op.name == "outputs" else rows), slice(rows)
            )

    def _run(self, batch: Batch[Ints], read: slice, written: slice) -> None:
        values = {name: tensor[read].clone() for name, tensor in self._values.items()}
        result = self._kernel(batch.map(torch.from_numpy), **values, **self._constants)
        if self._out is not None and result is not None:
            self._out[written] = result

    def _operand(self, argument: Any) -> Any:
        operands = self._operands
        match argument:
            case Value(width=0):
                return self._operand(argument.op.arguments["rows"])
            case Value():
                return torch.from_numpy(operands.columns(argument))
            case Vector() | Matrix() | Stack():
                return self._weights(operands.weights[argument])
            case Rows(pool=pool):
                dtype = _DTYPES[argument.element_type(operands.capacity.cache_type)]
                pages = torch.from_numpy(operands.states[argument]).view(dtype)
                return Paged(pages, pool, operands.capacity.pools.index(pool))
            case Slot():
                return torch.from_numpy(operands.states[argument]).view(torch.float32)
            case tuple():
                return tuple(map(self._operand, argument))
        return argument

    def _weights(self, loaded: Any) -> Any:
        if isinstance(loaded, HostStack):
            return [[self._weights(matrix) for matrix in expert] for expert in loaded.experts]
        if isinstance(loaded, HostMatrix):
            return Table(
                loaded.weight.rows,
                loaded.weight.columns,
                lambda rows: torch.from_numpy(loaded.look_up(rows.numpy())),
                self._row_by_row,
            )
        return torch.from_numpy(loaded)
