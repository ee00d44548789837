"""gpt-oss: attention sinks, every other layer sliding, and experts with a clamped SwiGLU."""

from __future__ import annotations

from ..ir import ops
from ..ir.values import Value
from . import blocks, rotary
from .config import Config, Weights
from .qwen import Qwen2

_SWIGLU_LIMIT = 7.0  # no key holds it
_SWA_ROPE_KEYS = "rope.freq_base", "rope.dimension_count"  # sliding layers may have their own


class GptOss(Qwen2, names=["gpt-oss"]):
    attention_tensors = ("attn_sinks",)

    def __init__(self, config: Config, weights: Weights) -> None:
        # It was trained with an untruncated YaRN ramp, but a file need not say so.
        super().__init__(config.assuming("rope.scaling.yarn_truncate", False), weights)
        own = {key: config.get(f"{key}_swa") for key in _SWA_ROPE_KEYS if f"{key}_swa" in config}
        angles = (
            rotary.angles(self.config.overriding(own), self.rope.size) if own else self.rope.angles
        )
        self.sliding_rope = self.rope._replace(angles=angles)

    def layer(self, index: int, w: Weights, x: Value) -> Value:
        window = self.window(index, period=2)
        rope = self.sliding_rope if window else self.rope
        x = x + blocks.attention(self.norm(x, w, "attn_norm"), w, rope, self.eps, window)
        h = self.norm(x, w, "post_attention_norm")
        used = self.config.count("expert_used_count")
        routing = ops.route(blocks.linear(h, w, "ffn_gate_inp"), used)
        return x + blocks.experts(h, routing, w, "swiglu_oai", _SWIGLU_LIMIT)
