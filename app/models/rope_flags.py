"""Turns `--rope-scaling` and its companions into keys that override those of the file."""

from __future__ import annotations

from typing import Any

from ..core.errors import SettingError
from ..core.settings import Settings
from . import rotary
from .source import Config


def rope_overrides(config: Config, settings: Settings) -> dict[str, Any]:
    """The keys, without their prefix. There are none if the file is read as it stands."""
    asked = {
        "rope.scaling.type": settings.rope_scaling,
        "rope.scaling.factor": settings.rope_scale,
        "rope.freq_base": settings.rope_freq_base,
        rotary.ORIGINAL_CONTEXT: settings.yarn_orig_ctx,
    }
    overrides = {key: value for key, value in asked.items() if value is not None}
    if rotary.scaling_type(config) == "longrope":
        if settings.rope_scaling:
            raise SettingError("This model has LongRoPE factors. Leave --rope-scaling out.")
        # As in llama.cpp, the short factors serve if no sequence can pass the original length.
        longest = settings.context or config.count("context_length")
        if longest <= rotary.original_context(config.overriding(overrides)):
            overrides[rotary.SHORT_FACTORS] = True
    if settings.rope_scale and rotary.scaling_type(config.overriding(overrides)) == "none":
        raise SettingError("--rope-scale needs --rope-scaling linear or yarn, and it is none here.")
    if stretched := _stretched_length(config, settings):
        overrides[rotary.LONGEST_SEQUENCE] = stretched
    return overrides


def _stretched_length(config: Config, settings: Settings) -> int | None:
    """How long a sequence the flags prepare the rope for."""
    if not settings.rope_scale:
        return settings.context if settings.rope_freq_base else None  # a base implies no length
    unscaled = max(1, int(config.count("context_length") / rotary.scaling_factor(config)))
    original = settings.yarn_orig_ctx or config.count(rotary.ORIGINAL_CONTEXT, unscaled)
    return min(int(original * settings.rope_scale), 1 << 30)
