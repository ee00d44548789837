"""Qwen3.5, dense and MoE: mostly gated DeltaNet layers, with gated attention between them.

Its MTP head is Llama's, whose block is here a layer with gated attention.
"""

from __future__ import annotations

from ..ir import ops
from ..ir.values import Value, require
from . import blocks
from .config import Config, Weights
from .qwen import Qwen3


class Qwen35(Qwen3, names=["qwen35", "qwen35moe"]):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        # Interleaved M-RoPE: pairs alternate among three axes, which for text all hold the same
        # position. A pair beyond its axis's section would not rotate at all.
        sections = [config.count("rope.dimension_sections", 0, layer=axis) for axis in range(3)]
        pairs = range(self.rope.angles.width // 2)
        is_valid = not any(sections) or all(pair // 3 < sections[pair % 3] for pair in pairs)
        require(is_valid, f"rope.dimension_sections, {sections}, leaves pairs out")

    def layer(self, index: int, w: Weights, x: Value) -> Value:
        mix = self.delta_net if "ssm_out" in w else self.attention
        x = x + mix(self.norm(x, w, "attn_norm"), w)
        return x + self.feed_forward(self.norm(x, w, "post_attention_norm"), w)

    def attention(self, x: Value, w: Weights) -> Value:
        both, k, v = blocks.query_key_value(x, w, gated=True)
        size = self.rope.size  # each head has its query, then its gate
        q, gate = (ops.columns(both, start, size, 2 * size) for start in (0, size))
        mixed = blocks.attend(q, k, v, w, self.rope, self.eps)
        return blocks.linear(ops.gate(gate, mixed, "sigmoid"), w, "attn_output")

    def delta_net(self, x: Value, w: Weights) -> Value:
        heads, width = self.config.count("ssm.time_step_rank"), w["ssm_out"].columns
        key_heads, key_size = map(self.config.count, ("ssm.group_count", "ssm.state_size"))
        # Merged or not, the matrices give the same columns in the same order.
        names = ["attn_qkv_gate"] if "attn_qkv_gate" in w else ["attn_qkv", "attn_gate"]
        names += ["ssm_beta_alpha"] if "ssm_beta_alpha" in w else ["ssm_beta", "ssm_alpha"]
        widths = 2 * key_heads * key_size + width, width, heads, heads
        qkv, gate, beta, alpha = blocks.linear(x, w, *names).split(*widths)
        qkv = ops.convolve(qkv, w["ssm_conv1d"])
        read = ops.delta_rule(qkv, beta, alpha, w["ssm_a"], w["ssm_dt.bias"], key_heads, key_size)
        read = ops.norm(read, w["ssm_norm"], self.eps, width // heads)
        return blocks.linear(ops.gate(gate, read, "silu"), w, "ssm_out")

    def feed_forward(self, x: Value, w: Weights) -> Value:
        update = super().feed_forward(x, w)
        if "ffn_gate_inp_shexp" not in w:
            return update
        shared = blocks.feed_forward(x, w, suffix="_shexp")
        return update + ops.gate(blocks.linear(x, w, "ffn_gate_inp_shexp"), shared, "sigmoid")
