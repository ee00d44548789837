"""What an architecture supplies: an embedding, layers and a head."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ..ir import ops
from ..ir.values import Value, require
from . import rotary
from .blocks import linear
from .config import Config, Weights

Carry = TypeVar("Carry")  # what flows between layers: a Value, or tuples and dicts of them


class Architecture(ABC, Generic[Carry]):
    """Its methods run once, on symbols, to record the model. They see no tensor and no device."""

    # Blocks use these only if a file has them, but here each attention layer must.
    attention_tensors: tuple[str, ...] = ()

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        # Blocks that predict further tokens come last, and the main pass skips them.
        blocks = config.count("block_count", most=len(weights.tensors))
        self.layers = blocks - config.count("nextn_predict_layers", 0)
        self.width = config.count("embedding_length")
        self.eps = config.number("attention.layer_norm_rms_epsilon")

    @abstractmethod
    def embed(self) -> Carry: ...

    @abstractmethod
    def layer(self, index: int, w: Weights, hidden: Carry, /) -> Carry: ...

    @abstractmethod
    def head(self, hidden: Carry, /) -> Value:
        """The logits, for the tokens that `ops.outputs` keeps."""

    def is_unused(self, tensor: str) -> bool:
        """Whether the file may hold this tensor although nothing reads it."""
        if tensor == rotary.longrope_tensors(self.config)[1]:
            return True
        block = re.match(r"blk\.(\d+)\.", tensor)
        return bool(block and self.layers <= int(block[1]) < self.config.count("block_count"))

    def norm(self, x: Value, w: Weights, name: str) -> Value:
        return ops.norm(x, w[name], self.eps)

    def logits(self, x: Value) -> Value:
        """The usual head. A file without an output matrix ties it to the embedding."""
        w = self.weights
        x = self.norm(x, w, "output_norm")
        logits = linear(x, w, "output" if "output" in w else "token_embd")
        return ops.softcap(logits, self.config.number("final_logit_softcapping", 0))

    def head_size(self) -> int:
        heads = self.config.count("attention.head_count", layer=0)
        size = self.config.count("attention.key_length", self.width // heads)
        require(size, f"its {heads} heads have no size")
        return size

    def window(self, index: int, period: int, full: int = -1) -> int | None:
        """A layer's sliding window. Unless the file says, the `full`th of each period has none."""
        config, key = self.config, "attention.sliding_window_pattern"
        if isinstance(config.get(key, period), list):
            slides = config.flag(key, layer=index)
        else:
            period = config.assuming(key, period).count(key, 0)
            slides = not period or index % period != full % period
        return (config.count("attention.sliding_window", 0) or None) if slides else None
