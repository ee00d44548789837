"""A checkpoint's rope settings, in the two forms that a GGUF has for them."""

import math

import numpy as np
from numpy.typing import NDArray

from .config import Config
from .recipe import Metadata


def rope_metadata(config: Config, head_size: int) -> Metadata:
    rope = _settings(config)
    # Dynamic scaling does nothing within the trained length, beyond which we never go.
    rope.require("rope_type", "default", "dynamic", "linear", "llama3", "yarn")
    rope.require("partial_rotary_factor", 1.0)
    keys = {"rope.dimension_count": head_size, "rope.freq_base": rope.number("rope_theta", 1e4)}
    kind = rope.get("rope_type")
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        # llama.cpp would ignore other values than these, and compute something else.
        rope.require("beta_fast", 32)
        rope.require("beta_slow", 1)
        rope.require("truncate", True)
        rope.require("attention_factor", 1 + 0.1 * math.log(rope.number("factor")))
        rope.require("mscale_all_dim", 0)
        keys["rope.scaling.original_context_length"] = rope.count(
            "original_max_position_embeddings", config.count("max_position_embeddings")
        )
    return keys


def rope_divisors(config: Config, head_size: int) -> NDArray[np.float32] | None:
    """Llama 3's scaling has no keys: it is a tensor that the frequencies are divided by."""
    rope = _settings(config)
    if rope.get("rope_type") != "llama3":
        return None
    frequencies = rope.number("rope_theta", 1e4) ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.count("original_max_position_embeddings", 8192) / (2 * math.pi)
    # Pairs that turned often within the trained length are kept; slow ones are slowed further.
    bounds = [rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)]
    speed = np.interp(turns, bounds, [1 / rope.number("factor", 8), 1])
    return np.asarray(1 / speed, np.float32)


def _settings(config: Config) -> Config:
    """transformers 5 has `rope_parameters`; 4 had `rope_scaling`, with the rest at the top."""
    values = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values |= config.section("rope_parameters").values | config.section("rope_scaling").values
    if values.get("rope_type") in (None, "default"):
        values["rope_type"] = values.get("type")
    return Config(config.path, values)
