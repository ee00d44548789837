"""RoPE frequencies and their scaling, from a file's keys and the flags that override them."""

from __future__ import annotations

import math
from typing import Any

from ..core.config import Settings
from ..core.errors import ModelError, SettingError
from ..core.weights import Weight
from ..ir import ops
from ..ir.values import Value, require
from .config import Config, Weights

ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
# No file has these two keys: `rope_overrides` sets them.
SHORT_FACTORS, LONGEST_SEQUENCE = "rope.scaling.use_short_factors", "rope.scaling.longest_sequence"


def frequencies(base: float, dimensions: int) -> list[float]:
    valid = base > 1 and 0 < dimensions <= 1 << 16 and dimensions % 2 == 0
    require(valid, f"rope cannot rotate {dimensions} values with a base of {base}")
    return [base ** (-i / dimensions) for i in range(0, dimensions, 2)]


def scaling_type(config: Config) -> object:
    return config.get("rope.scaling.type", "linear")


def scaling_factor(config: Config) -> float:
    return config.number("rope.scaling.factor", config.number("rope.scale_linear", 1)) or 1


def original_context(config: Config) -> int:
    return config.count(ORIGINAL_CONTEXT, config.count("context_length"))


def yarn_magnitude(config: Config) -> float:
    """YaRN's attention factor, from the scaling factor alone. llama.cpp never reads
    `rope.scaling.yarn_attn_factor`, and published files hold a meaningless 1.0 there."""
    return 1 + 0.1 * math.log(max(1, scaling_factor(config)))


def longrope_tensors(config: Config) -> tuple[str, str]:
    """Name LongRoPE's two tensors of factors: first the one in use, then the other."""
    long, short = "rope_factors_long.weight", "rope_factors_short.weight"
    return (short, long) if config.flag(SHORT_FACTORS, False) else (long, short)


def divisors_of(config: Config, weights: Weights) -> Weight | None:
    """The tensor that divides each frequency: Llama 3's, or one of LongRoPE's two."""
    if scaling_type(config) != "longrope":
        return weights.get("rope_freqs")
    return weights[longrope_tensors(config)[0]]


def stretched(config: Config, base: float, dimensions: int) -> tuple[list[float], float]:
    """Return the frequencies under the file's rope scaling, and their magnitude."""
    plain = frequencies(base, dimensions)
    kind = scaling_type(config)
    factor = scaling_factor(config)
    if kind == "none":
        return plain, 1.0
    if kind in ("linear", "longrope"):
        return [frequency / factor for frequency in plain], 1.0
    if kind != "yarn":
        raise ModelError(f"its rope scaling is {kind!r:.40}, not none, linear, yarn or longrope")

    # YaRN slows the pairs that rotate seldom within the original context, and keeps the fast ones.
    context = original_context(config)

    def pair_that_rotates(key: str, default: float) -> float:
        times = config.number(f"rope.scaling.{key}", default) or default
        return dimensions * math.log(context / (2 * math.pi * times)) / (2 * math.log(base))

    low, high = pair_that_rotates("yarn_beta_fast", 32), pair_that_rotates("yarn_beta_slow", 1)
    if config.flag("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dimensions - 1)
    slowed = (min(1, max(0, (pair - low) / max(high - low, 1e-3))) for pair in range(len(plain)))
    mixed = [f * (1 - share + share / factor) for f, share in zip(plain, slowed, strict=True)]
    return mixed, yarn_magnitude(config)


def angles(config: Config, head_size: int, divisors: Weight | None = None) -> Value:
    """The rope angles of layers with full attention."""
    base = config.number("rope.freq_base", 10_000)
    scaled, magnitude = stretched(config, base, config.count("rope.dimension_count", head_size))
    return ops.angles(scaled, divisors, magnitude * config.number("rope.scaling.attn_factor", 1))


def sliding_angles(config: Config, head_size: int, default_base: float = 10_000) -> Value:
    """The angles of sliding-window layers that have a rope of their own, which is never scaled."""
    base = config.number("rope.freq_base_swa", default_base)
    usual = min(config.count("rope.dimension_count", head_size), head_size)
    plain = frequencies(base, config.count("rope.dimension_count_swa", usual))
    return ops.angles(plain, None, config.number("rope.scaling.attn_factor", 1))


def rope_overrides(config: Config, settings: Settings) -> dict[str, Any]:
    """Turn `--rope-scaling` and related flags into keys, unprefixed, that override the file's."""
    asked = {
        "rope.scaling.type": settings.rope_scaling,
        "rope.scaling.factor": settings.rope_scale,
        "rope.freq_base": settings.rope_freq_base,
        ORIGINAL_CONTEXT: settings.yarn_orig_ctx,
    }
    overrides = {key: value for key, value in asked.items() if value is not None}
    if scaling_type(config) == "longrope":
        if settings.rope_scaling:
            raise SettingError("This model has LongRoPE factors. Leave --rope-scaling out.")
        # As in llama.cpp, the short factors serve if no sequence can pass the original length.
        longest = settings.context or config.count("context_length")
        if longest <= original_context(config.overriding(overrides)):
            overrides[SHORT_FACTORS] = True
    if settings.rope_scale and scaling_type(config.overriding(overrides)) == "none":
        raise SettingError("--rope-scale needs --rope-scaling linear or yarn, and it is none here.")
    if stretched := _stretched_length(config, settings):
        overrides[LONGEST_SEQUENCE] = stretched
    return overrides


def _stretched_length(config: Config, settings: Settings) -> int | None:
    """The sequence length that the flags scale the rope for, if they imply one."""
    if not settings.rope_scale:
        return settings.context if settings.rope_freq_base else None  # a base implies no length
    unscaled = max(1, int(config.count("context_length") / scaling_factor(config)))
    original = settings.yarn_orig_ctx or config.count(ORIGINAL_CONTEXT, unscaled)
    return min(int(original * settings.rope_scale), 1 << 30)
