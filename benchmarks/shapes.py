"""The tensors and keys of some real models, for `random_model` to fill."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from layershift.model_io.convert.converter import VALUE_TYPES

_CONVOLUTION_TAPS = 4


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32
    mean: float = 1.0  # of a float tensor; most are a norm's weights
    spread: float = 0.05

    @property
    def blocks(self) -> int:
        return math.prod(self.shape) // gguf.GGML_QUANT_SIZES[self.type][0]

    @property
    def nbytes(self) -> int:
        return self.blocks * gguf.GGML_QUANT_SIZES[self.type][1]


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    context: int
    matrices: Type
    embedding: Type
    output: Type | None = None  # None: tied to the embedding
    attention_every: int = 1  # the layers between are gated DeltaNet
    linear_heads: int = 0
    linear_key_heads: int = 0
    linear_size: int = 0
    experts: int = 0  # of `hidden` each
    used: int = 0
    more_bits: Type | None = None  # of values and `ffn_down` in half of the layers, as in Q4_K_M

    def tensors(self) -> Iterator[Tensor]:
        yield Tensor("token_embd.weight", (self.vocabulary, self.width), self.embedding)
        for layer in range(self.layers):
            attends = (layer + 1) % self.attention_every == 0
            for tensor in (
                *(self._attention() if attends else self._delta_net()),
                *self._feed_forward(),
            ):
                kind = self._type_in(layer, tensor)
                yield tensor._replace(name=f"blk.{layer}.{tensor.name}", type=kind)
        yield Tensor("output_norm.weight", (self.width,))
        if self.output is not None:
            yield Tensor("output.weight", (self.vocabulary, self.width), self.output)

    def _type_in(self, layer: int, tensor: Tensor) -> Type:
        """llama-quantize favours the first and last eighth of the layers, and each third one."""
        first = self.layers // 8
        is_favoured = not first <= layer < 7 * self.layers // 8 or (layer - first) % 3 == 2
        is_sensitive = tensor.name.startswith(("attn_v.", "attn_qkv.", "ffn_down"))
        return self.more_bits if self.more_bits and is_favoured and is_sensitive else tensor.type

    def _matrix(self, name: str, rows: int, columns: int = 0) -> Tensor:
        return Tensor(f"{name}.weight", (rows, columns or self.width), self.matrices)

    def _attention(self) -> Iterator[Tensor]:
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        yield Tensor("attn_norm.weight", (self.width,))
        # Qwen3.5 has a gate for each query.
        yield self._matrix("attn_q", queries * (2 if self.architecture == "qwen35" else 1))
        yield from (self._matrix(name, keys) for name in ("attn_k", "attn_v"))
        yield self._matrix("attn_output", self.width, queries)
        if self.architecture != "llama":
            yield from (Tensor(f"attn_{x}_norm.weight", (self.head_size,)) for x in "qk")

    def _delta_net(self) -> Iterator[Tensor]:
        inner = self.linear_heads * self.linear_size
        qkv = 2 * self.linear_key_heads * self.linear_size + inner
        yield Tensor("attn_norm.weight", (self.width,))
        yield from (self._matrix("attn_qkv", qkv), self._matrix("attn_gate", inner))
        yield from (self._matrix(name, self.linear_heads) for name in ("ssm_beta", "ssm_alpha"))
        yield Tensor("ssm_conv1d.weight", (qkv, _CONVOLUTION_TAPS), mean=0, spread=0.5)
        yield Tensor("ssm_a", (self.linear_heads,), mean=-0.5)  # negative, so the state decays
        yield Tensor("ssm_dt.bias", (self.linear_heads,), mean=-2)
        yield Tensor("ssm_norm.weight", (self.linear_size,))
        yield self._matrix("ssm_out", self.width, inner)

    def _feed_forward(self) -> Iterator[Tensor]:
        norm = "post_attention_norm" if self.architecture == "qwen35" else "ffn_norm"
        yield Tensor(f"{norm}.weight", (self.width,))
        if self.experts:
            router = self.experts, self.width
            yield Tensor("ffn_gate_inp.weight", router, mean=0, spread=self.width**-0.5)
        for name in "gate", "up", "down":
            shape = (self.width, self.hidden) if name == "down" else (self.hidden, self.width)
            if self.experts:
                yield Tensor(f"ffn_{name}_exps.weight", (self.experts, *shape), self.matrices)
            else:
                yield self._matrix(f"ffn_{name}", *shape)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.hidden)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.key_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(1e-6)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.used)
            writer.add_expert_feed_forward_length(self.hidden)
        if self.architecture == "qwen35":
            pairs = self.head_size // 8  # a quarter of each head turns
            writer.add_rope_dimension_count(2 * pairs)
            writer.add_rope_dimension_sections([(pairs + n) // 3 for n in (2, 1, 0)] + [0])
            writer.add_rope_freq_base(1e7)
            writer.add_full_attention_interval(self.attention_every)
            writer.add_ssm_conv_kernel(_CONVOLUTION_TAPS)
            writer.add_ssm_state_size(self.linear_size)
            writer.add_ssm_group_count(self.linear_key_heads)
            writer.add_ssm_time_step_rank(self.linear_heads)
            writer.add_ssm_inner_size(self.linear_heads * self.linear_size)


@dataclass(frozen=True)
class DeepSeek4Shape:
    """DeepSeek-V4-Flash's layers, with MXFP4 experts and Q8_0 matrices, as its GGUFs have them.

    It is cut to 4 of 43 layers, 64 of 256 experts and an eighth of the vocabulary.
    """

    architecture: str = "deepseek4"
    ratios: tuple[int, ...] = (0, 4, 128, 4)  # tokens to a compressed row, in each layer
    experts: int = 64
    vocabulary: int = 16_160
    width: int = 4096
    hidden: int = 2048
    heads: int = 64
    head_size: int = 512
    rank: int = 1024  # of the queries, and of each group of the output
    groups: int = 8
    index_size: int = 128
    top_k: int = 512
    window: int = 128
    streams: int = 4
    used: int = 6

    def tensors(self) -> Iterator[Tensor]:
        for name in "token_embd", "output":
            yield Tensor(f"{name}.weight", (self.vocabulary, self.width), Type.Q8_0)
        yield Tensor("output_norm.weight", (self.width,))
        yield from self._connection("output_hc", self.streams, scales=1)
        for layer, ratio in enumerate(self.ratios):
            for tensor in (*self._attention(ratio), *self._feed_forward()):
                yield tensor._replace(name=f"blk.{layer}.{tensor.name}")

    def _matrix(self, name: str, rows: int, columns: int = 0) -> Tensor:
        return Tensor(f"{name}.weight", (rows, columns or self.width), Type.Q8_0)

    def _connection(self, name: str, logits: int, scales: int = 3) -> Iterator[Tensor]:
        wide = self.streams * self.width
        yield Tensor(f"{name}_fn.weight", (logits, wide), mean=0, spread=wide**-0.5)
        yield Tensor(f"{name}_base.weight", (logits,), mean=0)
        yield Tensor(f"{name}_scale.weight", (scales,))

    def _compressor(self, name: str, ratio: int, size: int) -> Iterator[Tensor]:
        width = size * (2 if ratio == 4 else 1)
        yield from (self._matrix(f"{name}_compressor_{part}", width) for part in ("kv", "gate"))
        yield Tensor(f"{name}_compressor_ape.weight", (ratio, width), mean=0)
        yield Tensor(f"{name}_compressor_norm.weight", (size,))

    def _attention(self, ratio: int) -> Iterator[Tensor]:
        queries, reduced = self.heads * self.head_size, self.groups * self.rank
        yield from self._connection("hc_attn", self.streams * (self.streams + 2))
        for name, size in (
            ("attn", self.width),
            ("attn_q_a", self.rank),
            ("attn_kv_a", self.head_size),
        ):
            yield Tensor(f"{name}_norm.weight", (size,))
        yield Tensor("attn_sinks.weight", (self.heads,))
        yield self._matrix("attn_q_a", self.rank)
        yield self._matrix("attn_q_b", queries, self.rank)
        yield self._matrix("attn_kv", self.head_size)
        yield self._matrix("attn_output_a", reduced, queries // self.groups)
        yield self._matrix("attn_output_b", self.width, reduced)
        if ratio:
            yield from self._compressor("attn", ratio, self.head_size)
        if ratio == 4:
            yield from self._compressor("indexer", ratio, self.index_size)
            yield self._matrix("indexer.proj", self.heads)
            yield self._matrix("indexer.attn_q_b", self.heads * self.index_size, self.rank)

    def _feed_forward(self) -> Iterator[Tensor]:
        yield from self._connection("hc_ffn", self.streams * (self.streams + 2))
        yield Tensor("ffn_norm.weight", (self.width,))
        yield Tensor(
            "ffn_gate_inp.weight", (self.experts, self.width), mean=0, spread=self.width**-0.5
        )
        yield Tensor("exp_probs_b.bias", (self.experts,), mean=0)
        for name in "gate", "up", "down":
            shape = (self.width, self.hidden) if name == "down" else (self.hidden, self.width)
            yield Tensor(f"ffn_{name}_exps.weight", (self.experts, *shape), Type.MXFP4)
            yield self._matrix(f"ffn_{name}_shexp", *shape)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        keys = {
            "block_count": len(self.ratios),
            "context_length": 1 << 20,
            "embedding_length": self.width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": 1,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.q_lora_rank": self.rank,
            "attention.output_lora_rank": self.rank,
            "attention.output_group_count": self.groups,
            "attention.sliding_window": self.window,
            "attention.compress_ratios": list(self.ratios),
            "attention.compress_rope_freq_base": 16e4,
            "attention.indexer.head_count": self.heads,
            "attention.indexer.key_length": self.index_size,
            "attention.indexer.top_k": self.top_k,
            "rope.dimension_count": self.head_size // 8,
            "rope.freq_base": 1e4,
            "hyper_connection.count": self.streams,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "hash_layer_count": 0,
            "expert_count": self.experts,
            "expert_used_count": self.used,
            "expert_shared_count": 1,
            "expert_feed_forward_length": self.hidden,
            "expert_gating_func": 4,
            "expert_weights_scale": 1.5,
            "expert_weights_norm": True,
            "swiglu_clamp_exp": [10.0] * len(self.ratios),
        }
        for key, value in keys.items():
            writer.add_key_value(f"{self.architecture}.{key}", value, VALUE_TYPES[type(value)])


LLAMA = Shape(
    "llama", layers=32, width=4096, hidden=11008, heads=32, key_heads=32, head_size=128,
    vocabulary=32_000, context=4096, matrices=Type.Q4_0, embedding=Type.Q4_0, output=Type.Q6_K,
)  # fmt: skip
QWEN35 = Shape(
    "qwen35", layers=24, width=1024, hidden=3584, heads=8, key_heads=2, head_size=256,
    vocabulary=248_320, context=262_144, matrices=Type.Q4_K, embedding=Type.Q6_K,
    attention_every=4, linear_heads=16, linear_key_heads=16, linear_size=128,
)  # fmt: skip
# These three are in Q4_K_M.
LLAMA3 = replace(
    LLAMA, hidden=14336, key_heads=8, vocabulary=128_256, context=8192, matrices=Type.Q4_K,
    embedding=Type.Q4_K, more_bits=Type.Q6_K,
)  # fmt: skip
QWEN3_MOE = replace(
    LLAMA3, architecture="qwen3moe", layers=48, width=2048, hidden=768, key_heads=4,
    vocabulary=151_936, context=40_960, experts=128, used=8,
)  # fmt: skip
QWEN35_9B = replace(
    QWEN35, layers=32, width=4096, hidden=12288, heads=16, key_heads=4, linear_heads=32,
    embedding=Type.Q4_K, output=Type.Q6_K, more_bits=Type.Q6_K,
)  # fmt: skip


def _shrunk(shape: Shape) -> Shape:
    shape = replace(shape, layers=4, width=256, hidden=512, vocabulary=1024, context=4096)
    return replace(shape, heads=4, key_heads=2, head_size=64)


SHAPES: dict[str, Shape | DeepSeek4Shape] = {
    "llama2-7b": LLAMA,
    "llama3-8b": LLAMA3,
    "qwen3-30b-a3b": QWEN3_MOE,
    "qwen35-0.8b": QWEN35,
    "qwen35-9b": QWEN35_9B,
    "deepseek4-cut": DeepSeek4Shape(),
    "llama-tiny": _shrunk(LLAMA),
    "qwen35-tiny": replace(_shrunk(QWEN35), linear_heads=4, linear_key_heads=4, linear_size=64),
    "llama3-tiny": _shrunk(LLAMA3),
    "qwen3-moe-tiny": replace(_shrunk(QWEN3_MOE), hidden=256, experts=6, used=2),
    "qwen35-9b-tiny": replace(
        _shrunk(QWEN35_9B), linear_heads=4, linear_key_heads=2, linear_size=64
    ),
    "deepseek4-tiny": DeepSeek4Shape(
        experts=6, vocabulary=1024, width=256, hidden=128, heads=8, head_size=128, rank=64,
        groups=2, index_size=64, top_k=8, window=16,
    ),
}  # fmt: skip
