"""A bundle's one allocation on a card: what lies where, how to fill it, and views of it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...core.weights import Weight, WeightReader
from ..dequantize import Bytes, read_bytes, read_vector
from ..graph import Bundle
from ..parameters import Matrix, Parameter, Stack, Vector
from .formats import pack, packed_bytes, panel_rows
from .operands import DeviceMatrix, DeviceStack, device_matrix

Operand = Tensor | DeviceMatrix | DeviceStack
Content = Weight | Vector | tuple[int, ...]  # the last is a table of addresses

_ALIGNMENT = 128  # a cache line
_CUT_BYTES = 1 << 20  # read and packed at a time, so that it is still in cache


@dataclass(frozen=True)
class Piece:
    """Some bytes of the allocation."""

    offset: int
    nbytes: int
    contents: tuple[tuple[int, Content], ...]  # all that reaches into it, each with its offset

    def fill(self, reader: WeightReader, out: Bytes) -> None:
        """Write them to the start of `out`. Blocks, mostly without the GIL."""
        for offset, content in self.contents:
            first = self.offset - offset
            for at, data in _read(content, reader, max(0, first), first + self.nbytes):
                wanted = data[max(0, first - at) : first + self.nbytes - at]
                out[max(0, at - first) :][: len(wanted)] = wanted


def bundle_bytes(bundle: Bundle) -> int:
    return sum(_room(content) for parameter in bundle for content in _contents(parameter))


def pieces(bundle: Bundle, base_address: int, most_bytes: int) -> Iterator[Piece]:
    """The whole allocation, in order. Experts' addresses follow from `base_address`."""
    placed, end = [], 0
    for parameter in bundle:
        for content in _contents(parameter, base_address + end):
            placed.append((end, content))
            end += _room(content)
    offsets = [offset for offset, _ in placed]
    for start in range(0, end, most_bytes):
        nbytes = min(most_bytes, end - start)
        first, last = bisect_right(offsets, start) - 1, bisect_right(offsets, start + nbytes - 1)
        yield Piece(start, nbytes, tuple(placed[first:last]))


def bind(bundle: Bundle, memory: Tensor, tuned: bool) -> dict[Parameter, Operand]:
    """Views of `memory`, which is flat uint8. Unless `tuned`, they never call Triton."""
    operands: dict[Parameter, Operand] = {}
    for parameter in bundle:
        size = bundle_bytes((parameter,))
        own, memory = memory[:size], memory[size:]
        if isinstance(parameter, Vector):
            operands[parameter] = own[: parameter.nbytes].view(torch.float32)
        elif isinstance(parameter, Matrix):
            operands[parameter] = device_matrix(parameter.weight, own, tuned)
        else:
            experts = own[: parameter.count * expert_room(parameter)].view(parameter.count, -1)
            addresses = own[experts.numel() :].view(torch.int64)[: parameter.count]
            operands[parameter] = bind_stack(parameter, experts, addresses, tuned)
    return operands


def bind_stack(
    stack: Stack, experts: Tensor | Mapping[int, Tensor], addresses: Tensor, tuned: bool
) -> DeviceStack:
    return DeviceStack(*expert_layout(stack), experts, addresses, tuned)


@lru_cache(maxsize=1024)
def expert_layout(stack: Stack) -> tuple[tuple[Weight, Weight, Weight], tuple[int, int, int]]:
    """Any one expert's matrices, and their offsets from its address."""
    gate, up, _ = weights = stack.expert(0)
    return weights, (0, _room(gate), _room(gate) + _room(up))


def expert_room(stack: Stack) -> int:
    return sum(map(_room, stack.expert(0)))


def _contents(parameter: Parameter, address: int = 0) -> list[Content]:
    if isinstance(parameter, Stack):
        each, experts = expert_room(parameter), range(parameter.count)
        addresses = tuple(address + index * each for index in experts)
        return [*(weight for index in experts for weight in parameter.expert(index)), addresses]
    return [parameter.weight if isinstance(parameter, Matrix) else parameter]


def _room(content: Content) -> int:
    if isinstance(content, Weight):
        nbytes = packed_bytes(content)
    else:
        nbytes = content.nbytes if isinstance(content, Vector) else 8 * len(content)
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _read(
    content: Content, reader: WeightReader, start: int, stop: int
) -> Iterator[tuple[int, Bytes]]:
    """At least these bytes of it as a card holds them, in cuts, each with its offset."""
    if isinstance(content, Vector):
        yield 0, read_vector(reader, content).view(np.uint8)
    elif isinstance(content, tuple):
        yield 0, np.array(content, np.int64).view(np.uint8)
    else:
        panel = panel_rows(content)
        panel_bytes = panel * content.row_bytes
        step = max(1, _CUT_BYTES // panel_bytes) * panel
        end = min(content.rows, -(-stop // panel_bytes) * panel)
        for row in range(start // panel_bytes * panel, end, step):
            rows = read_bytes(reader, content.cut(row, min(step, end - row)))
            yield row * content.row_bytes, pack(rows, content.type)
