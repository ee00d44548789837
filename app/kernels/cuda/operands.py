"""Matrices and experts on a card. Tuned and reference kernels both take them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from ...core.weights import Weight
from ..reference.operands import Table
from . import plain
from .formats import packed_bytes


@dataclass(frozen=True)
class DeviceMatrix(Table):
    type: str = field(kw_only=True)
    data: Tensor = field(kw_only=True)  # flat bytes, laid out as formats.py says


@dataclass(frozen=True)
class DeviceStack:
    """All of a layer's experts, or one wave of them."""

    weights: tuple[Weight, Weight, Weight]  # the gate, up and down matrices of any one expert
    offsets: tuple[int, int, int]  # of those, from the expert's address
    experts: Tensor | Mapping[int, Tensor]  # each one's bytes
    addresses: Tensor  # [expert], or 0 if absent: all that tuned kernels know of where they are
    tuned: bool
    heat: Tensor | None = None  # [expert]: kernels add their visits to it

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, expert: int) -> list[DeviceMatrix]:
        return [
            device_matrix(weight, self.experts[expert][offset:], self.tuned)
            for weight, offset in zip(self.weights, self.offsets, strict=True)
        ]


def device_matrix(weight: Weight, memory: Tensor, tuned: bool) -> DeviceMatrix:
    data = memory[: packed_bytes(weight)]
    bound = partial(_look_up_in_triton if tuned else plain.look_up, weight, data)
    return DeviceMatrix(weight.rows, weight.columns, bound, type=weight.type, data=data)


def _look_up_in_triton(weight: Weight, data: Tensor, rows: Tensor) -> Tensor:
    from .embed import look_up  # Triton may be missing where nothing calls this

    return look_up(weight, data, rows)
