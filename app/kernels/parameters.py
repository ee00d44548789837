"""The forms in which operations take weights. Each device keeps them in a layout of its own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..core.weights import Weight, cut_expert


@dataclass(frozen=True)
class Matrix:
    """Multiplied by or looked up in. It stays in the file's type."""

    weight: Weight

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes


@dataclass(frozen=True)
class Vector:
    """Something small, such as a norm's weight. It becomes flat float32."""

    source: Weight | tuple[float, ...]

    @property
    def size(self) -> int:
        return self.source.size if isinstance(self.source, Weight) else len(self.source)

    @property
    def nbytes(self) -> int:
        return 4 * self.size


@dataclass(frozen=True)
class Stack:
    """A layer's experts: each weight is [expert, rows, columns].

    Kernels reach an expert through a table of addresses, so whoever fills that table decides
    where experts live.
    """

    gate: Weight
    up: Weight  # the same weight as `gate` if the file joins them, gate first
    down: Weight

    @property
    def count(self) -> int:
        return self.down.shape[0]

    @cached_property
    def expert_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.expert(0))

    @cached_property
    def form(self) -> str:
        """Experts of one form take the same room, on any device."""
        return " ".join(f"{weight.type}{weight.shape}" for weight in self.expert(0))

    @property
    def nbytes(self) -> int:
        return self.count * self.expert_bytes

    def expert(self, index: int) -> tuple[Weight, Weight, Weight]:
        """The gate, up and down matrices of one."""
        return cut_expert(self.gate, self.up, self.down, index)


Parameter = Matrix | Vector | Stack


def weights_of(parameter: Parameter) -> tuple[Weight, ...]:
    if isinstance(parameter, Stack):
        return parameter.gate, parameter.up, parameter.down
    source = parameter.weight if isinstance(parameter, Matrix) else parameter.source
    return (source,) if isinstance(source, Weight) else ()
