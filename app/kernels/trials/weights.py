"""Random weights of any tensor type, in memory."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.tensor_types import TENSOR_TYPES
from ...core.weights import Weight
from ..dequantize import Bytes, dequantize


def block_columns(kind: str) -> int:
    return TENSOR_TYPES[kind].columns


@cache
def random_blocks(kind: str) -> Bytes:
    """Random bytes that decode to values of a sane size, so that every bit of a block varies."""
    blocks = np.random.default_rng(0).integers(0, 256, (8192, TENSOR_TYPES[kind].nbytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(dequantize(blocks, kind)).max(axis=1)
    return blocks.compress((largest > 0.01) & (largest < 1), axis=0)


class RandomWeights:
    """Makes weights, and reads them as a model file would."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self._data = bytearray()

    def add(self, kind: str, shape: tuple[int, ...], array: NDArray[Any]) -> Weight:
        weight = Weight(f"w{len(self._data)}", kind, shape, array.nbytes, offset=len(self._data))
        self._data += array.tobytes()
        return weight

    def floats(self, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Weight:
        return self.add("F32", shape, self.random.normal(mean, spread, shape).astype(np.float32))

    def of_type(self, kind: str, *shape: int) -> Weight:
        blocks = random_blocks(kind)
        chosen = self.random.integers(len(blocks), size=math.prod(shape) // block_columns(kind))
        return self.add(kind, shape, blocks[chosen])

    def scaled(self, weight: Weight) -> Weight:
        """The same weight with a `.scale` tensor."""
        count = weight.shape[0] if len(weight.shape) == 3 else 1
        return replace(weight, scale=self.floats(count, mean=0.5, spread=0.1))

    def read_into(self, weight: Weight, out: memoryview) -> None:
        out[: weight.nbytes] = self._data[weight.offset : weight.offset + weight.nbytes]
