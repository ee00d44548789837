"""Laguna: gated attention, three sliding layers after each global one, and a shared expert."""

from __future__ import annotations

from ..ir import ops
from ..ir.values import Value
from . import blocks, rotary
from .config import Config, Weights
from .qwen import Qwen3


class Laguna(Qwen3, names=["laguna"]):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        size, base = self.rope.size, config.number("rope.freq_base", 10_000)
        plain = config.overriding({"rope.scaling.attn_factor": 1})  # only global layers have that
        self.sliding_rope = ops.Rope(rotary.sliding_angles(plain, size, base), size)

    def layer(self, index: int, w: Weights, x: Value) -> Value:
        window = self.window(index, period=4, full=0)
        h = self.norm(x, w, "attn_norm")
        q, k, v, gate = blocks.query_key_value(h, w, "attn_gate")
        rope = self.sliding_rope if window else self.rope
        mixed = blocks.attend(q, k, v, w, rope, self.eps, window)
        x = x + blocks.linear(ops.gate(gate, mixed, "softplus"), w, "attn_output")
        return x + self.feed_forward(self.norm(x, w, "ffn_norm"), w)

    def feed_forward(self, x: Value, w: Weights) -> Value:
        if "ffn_gate_inp" not in w:
            return blocks.feed_forward(x, w)
        routing = blocks.route(x, w, self.config, default="sigmoid")
        return blocks.experts(x, routing, w) + blocks.feed_forward(x, w, suffix="_shexp")
