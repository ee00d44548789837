"""DeepSeek-V4: several residual streams, and attention over a window plus compressed KV."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ..core.kv_spec import KVPool
from ..ir import ops
from ..ir.values import Value, require
from . import blocks, rotary
from .base import Architecture
from .config import Config, Weights

_MAX_ROWS = 1 << 13  # each token gathers this many, whether or not they exist yet


class _Angles(NamedTuple):
    query: Value
    inverse: Value  # keys are values too, so attention's result is rotated back
    group: Value  # at the first position of the group that a token ends


class DeepSeek4(Architecture[Value], names=["deepseek4"]):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        if "nextn.eh_proj" not in weights.of_layer(self.layers):
            self.layers = config.count("block_count")  # a file may announce blocks that it lacks
        self.streams = config.count("hyper_connection.count", most=64)
        self.stream_eps = config.number("hyper_connection.epsilon")
        self.size = self.head_size()
        self.angles = cache(self.make_angles)  # layers with one ratio share theirs

    def ratio(self, index: int) -> int:
        """The number of tokens per compressed row, or 0 if the layer has only its window."""
        return self.config.count("attention.compress_ratios", 0, layer=index)

    def make_angles(self, ratio: int) -> _Angles:
        config, dimensions = self.config, self.config.count("rope.dimension_count")
        if ratio:
            base = config.number("attention.compress_rope_freq_base")
            frequencies, _ = rotary.stretched(config, base, dimensions)
        else:
            frequencies = rotary.frequencies(config.number("rope.freq_base"), dimensions)
        inverse = ops.angles([-frequency for frequency in frequencies])
        return _Angles(ops.angles(frequencies), inverse, ops.angles(frequencies, shift=1 - ratio))

    def embed(self) -> Value:
        return ops.concat(*[ops.embed(self.weights["token_embd"])] * self.streams)

    def layer(self, index: int, w: Weights, streams: Value) -> Value:
        streams = self.connect(streams, w, "attn", lambda x: self.attention(index, x, w))
        return self.connect(streams, w, "ffn", lambda x: self.feed_forward(index, x, w))

    def head(self, streams: Value) -> Value:
        x, _ = self.collapse(ops.outputs(streams), self.weights, "output_hc")
        return self.logits(x)

    def mtp_state(self, streams: Value) -> Value:
        return streams

    def mtp(self, previous: Value, hidden: Value) -> tuple[Value, Value]:
        """One more layer, which takes and hands on all the streams, before any norm. A side file's
        `output_hc` tensors are the head's own."""
        streams = self.layer(self.layers, self.nextn, ops.concat(*self.nextn_inputs(previous)))
        x, _ = self.collapse(streams, self.weights, "output_hc")
        return streams, self.nextn_logits(self.nextn_norm(x))

    def collapse(self, streams: Value, w: Weights, name: str) -> tuple[Value, Value]:
        """Mix the streams into one. Also return the logits of all this connection's weights."""
        logits = blocks.linear(ops.norm(streams, None, self.eps), w, f"{name}_fn")
        scale, base = w[f"{name}_scale"], w[f"{name}_base"]
        return ops.collapse(streams, logits[: self.streams], scale, base, self.stream_eps), logits

    def connect(
        self, streams: Value, w: Weights, name: str, block: Callable[[Value], Value]
    ) -> Value:
        """Wrap a block in a hyper-connection, where other models add a residual."""
        x, logits = self.collapse(streams, w, f"hc_{name}")
        update = block(self.norm(x, w, f"{name}_norm"))
        scale, base = w[f"hc_{name}_scale"], w[f"hc_{name}_base"]
        rounds = self.config.count("hyper_connection.sinkhorn_iterations", most=256)
        mixing = logits[self.streams :]
        return ops.expand(streams, update, mixing, scale, base, self.stream_eps, rounds)

    def attention(self, index: int, x: Value, w: Weights) -> Value:
        ratio, size = self.ratio(index), self.size
        angles = self.angles(ratio)
        latent, kv = blocks.project(x, w, "attn_q_a", "attn_kv")
        latent = self.norm(latent, w, "attn_q_a_norm")
        q = ops.norm(blocks.linear(latent, w, "attn_q_b"), None, self.eps, size)
        kv = _rotate(self.norm(kv, w, "attn_kv_a_norm"), angles.query, size)
        window = self.config.count("attention.sliding_window", most=_MAX_ROWS)
        recent = ops.append(kv, KVPool(window=window))
        distant = self.compress(x, w, "attn_compressor", ratio, size) if ratio else None
        chosen = self.index(x, latent, w, ratio) if "indexer.proj" in w else None
        q = _rotate(q, angles.query, size)
        mixed = ops.sparse_attention(q, recent, distant, chosen, w["attn_sinks"])
        return self.output(_rotate(mixed, angles.inverse, size), w)

    def compress(self, x: Value, w: Weights, name: str, ratio: int, size: int) -> Value:
        """Append to a KV cache that has one row for every `ratio` tokens."""
        require(w[f"{name}_ape"].rows == ratio, f"{name}_ape does not have {ratio} rows")
        both = blocks.linear(x, w, f"{name}_kv", f"{name}_gate")
        row = self.norm(ops.compress(both, w[f"{name}_ape"], size), w, f"{name}_norm")
        return ops.append(_rotate(row, self.angles(ratio).group, size), KVPool(stride=ratio))

    def index(self, x: Value, latent: Value, w: Weights, ratio: int) -> Value:
        """Select the compressed rows that each token attends to."""
        size = self.config.count("attention.indexer.key_length")
        keys = self.compress(x, w, "indexer_compressor", ratio, size)
        q = _rotate(blocks.linear(latent, w, "indexer.attn_q_b"), self.angles(ratio).query, size)
        count = self.config.count("attention.indexer.top_k", most=_MAX_ROWS)
        return ops.select(q, blocks.linear(x, w, "indexer.proj"), keys, count)

    def output(self, x: Value, w: Weights) -> Value:
        """Each group of heads goes through its own rows of the first matrix."""
        first, count = w["attn_output_a"], self.config.count("attention.output_group_count")
        rank, uneven = divmod(first.rows, count)
        require(not uneven, f"{first.name} does not divide into {count} groups")
        groups = enumerate(x.split(*[first.columns] * count))
        reduced = ops.concat(*(ops.matmul(g, first.cut(i * rank, rank)) for i, g in groups))
        return blocks.linear(reduced, w, "attn_output_b")

    def feed_forward(self, index: int, x: Value, w: Weights) -> Value:
        limit = self.config.number("swiglu_clamp_exp", 0, layer=index)
        shared_limit = self.config.number("swiglu_clamp_shexp", limit, layer=index)
        routing = blocks.route(x, w, self.config, default="sqrt_softplus")
        routed = blocks.experts(x, routing, w, limit=limit or math.inf)
        return routed + blocks.feed_forward(x, w, suffix="_shexp", limit=shared_limit or math.inf)

    def is_unused(self, tensor: str) -> bool:
        """The vision variant routes image tokens by a bias of their own."""
        return tensor.endswith(".exp_probs_b_vl.bias") or super().is_unused(tensor)


def _rotate(x: Value, angles: Value, size: int) -> Value:
    """Apply rope to the last values of each head."""
    return ops.rope(x, ops.Rope(angles, size, adjacent=True, offset=size - angles.width))
