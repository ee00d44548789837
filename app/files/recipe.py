"""What an architecture tells the converter: its metadata, and where each tensor comes from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.weights import Weight
from .checkpoint import Checkpoint
from .config import Config

# The Python type decides the GGUF's: int is UINT32, float is FLOAT32.
Metadata = dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    """A tensor to write: the rows of its `sources`, one after another."""

    name: str
    shape: tuple[int, ...]
    sources: tuple[Weight | NDArray[np.float32], ...]
    rope_head: int = 0  # if set, the halves of each head of this many rows are interleaved
    exact: bool = False  # kept in F32, as vectors always are


@dataclass(frozen=True)
class Recipe:
    architecture: str
    metadata: Callable[[Config], Metadata]  # keys without the architecture's prefix
    tensors: Callable[[Config, Checkpoint], Iterator[Tensor]]
    vocabulary: Callable[[Config], Metadata] | None = None  # if not that of its tokenizer files
