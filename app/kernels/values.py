"""Operations and their results, as symbols. Running a model's code on these records it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

from ..core.errors import ModelError
from ..core.weights import Weight
from .parameters import Vector

T = TypeVar("T")


def require(condition: object, problem: str) -> None:
    """Kernels trust shapes, so every shape that a file decides is checked while recording."""
    if not condition:
        raise ModelError(problem)


def find(kind: type[T], nest: object) -> Iterator[T]:
    """Each `kind` in nested tuples, lists and mappings."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, tuple | list | Mapping):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from find(kind, item)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str  # of its kernel
    arguments: Mapping[str, Any]
    width: int  # of its result; 0 if it only writes state
    per_output: bool  # it has a row for each token whose logits are wanted, not for each token
    function: Callable[..., Any] | None = None  # a model's own kernel, in torch

    @cached_property
    def leaves(self) -> list[Any]:
        """Its arguments, with tuples spread out."""
        return [x for a in self.arguments.values() for x in (a if isinstance(a, tuple) else (a,))]

    @cached_property
    def inputs(self) -> list[Op]:
        return [leaf.op for leaf in self.leaves if isinstance(leaf, Value)]


@dataclass(frozen=True, repr=False)
class Value:
    """`width` floats for each token: some or all columns of an operation's result."""

    op: Op
    start: int
    width: int

    def __getitem__(self, columns: slice) -> Value:
        start, stop = columns.start or 0, self.width if columns.stop is None else columns.stop
        require(0 <= start < stop <= self.width, f"{self.width} values end before {stop}")
        return Value(self.op, self.start + start, stop - start)

    def split(self, *widths: int) -> list[Value]:
        require(sum(widths) == self.width, f"{self.width} values do not split into {widths}")
        return [self[end - n : end] for n, end in zip(widths, accumulate(widths), strict=True)]

    def __add__(self, other: Value) -> Value:
        require(self.width == other.width, f"cannot add {other.width} values to {self.width}")
        if other._is_bare_matmul():
            return other.with_arguments(residual=self)
        return record("add", self.width, x=self, y=other)

    def __mul__(self, by: float | Weight) -> Value:
        """By a number, or by a weight of one element or one per column."""
        if isinstance(by, Weight):
            require(by.size in (1, self.width), f"{by.name} does not have {self.width} values")
            return record("scale", self.width, x=self, weight=Vector(by), size=by.size, factor=1.0)
        if by == 1:
            return self
        if self._is_bare_matmul():
            return self.with_arguments(factor=self.op.arguments["factor"] * by)
        return record("scale", self.width, x=self, weight=None, size=0, factor=by)

    def _is_bare_matmul(self) -> bool:
        """A matmul can scale its result and add to it on the way out, for nothing."""
        whole = self.op.name == "matmul" and self.width == self.op.width
        return whole and self.op.arguments["residual"] is None

    def with_arguments(self, **arguments: Any) -> Value:
        return replace(self, op=replace(self.op, arguments={**self.op.arguments, **arguments}))


def record(
    name: str, width: int, function: Callable[..., Any] | None = None, /, **arguments: Any
) -> Value:
    per_output = name == "outputs" or any(v.op.per_output for v in find(Value, arguments))
    return Value(Op(name, arguments, width, per_output, function), 0, width)
