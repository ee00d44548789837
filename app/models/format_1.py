"""Which models still compute what they did when snapshots were written in format 1.

Such a file does not say what computed it. Whoever fixes an architecture's arithmetic must therefore
add the models that the fix affects here; tests/models/test_arithmetic.py fails as a reminder.
"""

from __future__ import annotations

import math

from . import rotary
from .model import Model
from .source import Config

_ARCHITECTURES = (
    "llama granite granitemoe qwen2 qwen3 qwen3moe qwen35 qwen35moe gemma3 gemma4 laguna gpt-oss "
    "deepseek4"
)


def is_unchanged_since_format_1(model: Model) -> bool:
    """A plug-in's code may have changed unseen, so it never counts as unchanged."""
    name = model.file.architecture
    config = Config(model.file.metadata, name)
    if name not in _ARCHITECTURES.split() or model.overrides.keys() - {rotary.LONGEST_SEQUENCE}:
        return False
    if rotary.scaling_type(config) == "yarn":
        used = rotary.yarn_magnitude(config)
        if not math.isclose(config.get("rope.scaling.yarn_attn_factor", used), used, rel_tol=1e-6):
            return False
    if name.startswith("granite"):
        return config.flag("rope.scaling.finetuned", True)
    if name.startswith("gemma"):
        return config.number("rope.scaling.attn_factor", 1) == 1
    return name != "gpt-oss" or all(
        f"{key}_swa" not in config or config.get(f"{key}_swa") == config.get(key, 0)
        for key in ("rope.freq_base", "rope.dimension_count")
    )
