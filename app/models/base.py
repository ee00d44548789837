"""The base class of architectures, each of which supplies an embedding, layers and a head."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from ..ir import ops
from ..ir.values import Value, require
from . import rotary
from .blocks import linear
from .config import Config, Weights

Hidden = TypeVar("Hidden")  # the hidden states: a Value, or tuples and dicts of them
BUILT_IN: dict[str, type[Architecture[Any]]] = {}  # by `general.architecture`


class Architecture(ABC, Generic[Hidden]):
    """A model's forward pass. Its methods are traced once, and see no tensor and no device."""

    # Tensors that are optional to `blocks`, but that each attention layer of this model must have.
    attention_tensors: tuple[str, ...] = ()

    def __init_subclass__(cls, names: Iterable[str] = (), **options: Any) -> None:
        """Register a built-in architecture under `names`. A plug-in uses an entry point instead."""
        super().__init_subclass__(**options)
        BUILT_IN.update(dict.fromkeys(names, cls))

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        # Multi-token prediction (MTP) blocks come last, and the main pass skips them.
        blocks = config.count("block_count", most=len(weights.tensors))
        self.layers = blocks - config.count("nextn_predict_layers", 0)
        self.width = config.count("embedding_length")
        self.eps = config.number("attention.layer_norm_rms_epsilon")

    @abstractmethod
    def embed(self) -> Hidden: ...

    @abstractmethod
    def layer(self, index: int, w: Weights, hidden: Hidden, /) -> Hidden: ...

    @abstractmethod
    def head(self, hidden: Hidden, /) -> Value:
        """Return the logits of the tokens that `ops.outputs` keeps."""

    def is_unused(self, tensor: str) -> bool:
        """Whether the file may hold this tensor although nothing reads it."""
        if tensor == rotary.longrope_tensors(self.config)[1]:
            return True
        block = re.match(r"blk\.(\d+)\.", tensor)
        return bool(block and self.layers <= int(block[1]) < self.config.count("block_count"))

    def norm(self, x: Value, w: Weights, name: str) -> Value:
        return ops.norm(x, w[name], self.eps)

    def logits(self, x: Value) -> Value:
        """Apply the usual head. A file without an output matrix ties it to the embedding."""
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
        """A layer's sliding window, or None. By default, layer `full` of each period has none."""
        config, key = self.config, "attention.sliding_window_pattern"
        if isinstance(config.get(key, period), list):
            slides = config.flag(key, layer=index)
        else:
            period = config.assuming(key, period).count(key, 0)
            slides = not period or index % period != full % period
        return (config.count("attention.sliding_window", 0) or None) if slides else None
