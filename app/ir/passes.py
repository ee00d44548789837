"""Graph rewrites. A rule replaces one operation, and `Rewriter` applies it to a whole graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .values import Op, Value

# Returns an operation with the same result, or its argument. The inputs are already rewritten.
Rule = Callable[[Op], Op]


class Rewriter:
    """Applies a rule bottom-up. Each operation is rewritten once, so shared inputs stay shared."""

    def __init__(self, rule: Rule, fixed: Iterable[Op] = ()) -> None:
        """The `fixed` operations stay as they are."""
        self._rule = rule
        self._done = {op: op for op in fixed}

    def rewrite(self, op: Op) -> Op:
        if op not in self._done:
            new = op
            if list(map(self.rewrite, op.inputs)) != op.inputs:
                new = replace(op, arguments={k: self._update(v) for k, v in op.arguments.items()})
            self._done[op] = self._rule(new)
        return self._done[op]

    def _update(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._update, argument))
        if isinstance(argument, Value):
            return replace(argument, op=self._done[argument.op])
        return argument


def fuse_matmul_epilogue(op: Op) -> Op:
    """Fold a constant factor or a residual add into the matmul before it, where both are free."""
    given = op.arguments
    if op.function:
        return op
    if op.name == "add" and _is_bare_matmul(given["y"]):
        y: Value = given["y"]
        return y.with_arguments(residual=given["x"]).op
    if op.name == "scale" and given["weight"] is None and _is_bare_matmul(given["x"]):
        x: Value = given["x"]
        return x.with_arguments(factor=x.op.arguments["factor"] * given["factor"]).op
    return op


def narrow_matmuls(op: Op) -> Op:
    """Where an input is one matrix's share of a joined matmul, multiply by that matrix alone.

    That pays if nothing reads the other shares.
    """
    given = op.arguments
    narrowed = {name: _own_matmul(x) for name, x in given.items() if isinstance(x, Value)}
    is_same = all(x is given[name] for name, x in narrowed.items())
    return op if is_same else replace(op, arguments={**given, **narrowed})


def _own_matmul(value: Value) -> Value:
    whole, start = Value(value.op, 0, value.op.width), 0
    if value == whole or not _is_bare_matmul(whole):
        return value
    given = value.op.arguments
    for index, matrix in enumerate(given["weights"]):
        if (value.start, value.width) == (start, matrix.weight.rows):
            own = {name: given[name][index : index + 1] for name in ("weights", "scales", "biases")}
            op = replace(value.op, arguments={**given, **own}, width=value.width)
            return Value(op, 0, op.width)
        start += matrix.weight.rows
    return value


def _is_bare_matmul(value: Value) -> bool:
    op = value.op
    is_whole = op.name == "matmul" and not op.function and value.width == op.width
    return is_whole and op.arguments["residual"] is None
