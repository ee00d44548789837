"""gpt-oss: attention sinks, every other layer sliding, and experts with a clamped SwiGLU."""

from __future__ import annotations

from ..kernels import ops
from ..kernels.values import Value
from . import blocks
from .qwen import Qwen
from .source import Weights

_LIMIT = 7.0  # no key holds it


class GptOss(Qwen):
    def layer(self, index: int, w: Weights, x: Value) -> Value:
        window = self.window(index, period=2)
        x = x + blocks.attention(self.norm(x, w, "attn_norm"), w, self.rope, self.eps, window)
        h = self.norm(x, w, "post_attention_norm")
        used = self.config.count("expert_used_count")
        routing = ops.route(blocks.linear(h, w, "ffn_gate_inp"), used)
        return x + blocks.experts(h, routing, w, "swiglu_oai", _LIMIT)
