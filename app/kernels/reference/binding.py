"""An operation's arguments, turned from symbols into what a kernel in torch takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.state import Capacity, Rows, Slot, State
from ..parameters import Matrix, Parameter, Stack, Vector
from ..values import Op, Value, find
from .operands import Paged

_DTYPES = {"f16": torch.float16, "f32": torch.float32, "q8_0": torch.int8}


class Arguments:
    """Weights and state are bound once; other operations' results at each call."""

    def __init__(
        self,
        op: Op,
        capacity: Capacity,
        weight: Callable[[Parameter], Any],
        state: Callable[[State], Tensor],  # [unit, byte]
    ) -> None:
        def bind(argument: Any) -> Any:
            if isinstance(argument, Value) and not argument.width:
                argument = argument.op.arguments["rows"]  # the history that it wrote
            match argument:
                case Vector() | Matrix() | Stack():
                    return weight(argument)
                case Rows(pool=pool):
                    dtype = _DTYPES[argument.element_type(capacity.cache_type)]
                    return Paged(state(argument).view(dtype), pool, capacity.pools.index(pool))
                case Slot():
                    return state(argument).view(torch.float32)
            return argument

        self._bound = {name: _each(bind, argument) for name, argument in op.arguments.items()}
        self._open = {name: bound for name, bound in self._bound.items() if any(find(Value, bound))}

    def given(self, rows: Callable[[Value], Tensor]) -> dict[str, Any]:
        def fill(argument: Any) -> Any:
            return rows(argument) if isinstance(argument, Value) else argument

        return self._bound | {name: _each(fill, argument) for name, argument in self._open.items()}


def _each(convert: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(_each(convert, item) for item in argument)
    return convert(argument)
