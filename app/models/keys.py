"""Keys that change what llama.cpp computes, with values that no architecture here implements."""

from __future__ import annotations

from ..kernels.values import require
from .source import Config


def refuse_unsupported_keys(config: Config) -> None:
    """Refuse the file by the key's name, since ignoring it would give wrong answers in silence."""

    def expect(key: str, usual: object, meaning: str) -> None:
        value = config.get(key, usual)
        require(value == usual, f"{config.prefix}.{key} is {value!r:.40}, so {meaning}")

    expect("attention.causal", True, "its attention is not causal")
    expect("classifier_free_guidance", False, "it needs classifier-free guidance")
    expect("rope.section_order", "tyxz", "its rope takes the axes in another order")
    if (groups := config.count("expert_group_count", 0)) > 1:
        expect("expert_group_used_count", groups, "it routes to groups of experts")
    for suffix in "", "_swa":
        if (key := f"attention.key_length{suffix}") in config:
            expect(
                f"attention.value_length{suffix}", config.get(key), "keys and values differ in size"
            )
