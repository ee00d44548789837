"""Write a GGUF with a real model's shape and random weights: it talks nonsense at the real speed.

python -m benchmarks.random_model qwen35-0.8b -o qwen35-0.8b.gguf
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from layershift import LayershiftError
from layershift.core.sizes import show_size
from layershift.files.atomic import atomically
from layershift.files.writer import write_in_chunks
from layershift.kernels.dequantize import Bytes

_POOL_BLOCKS = 8192
_CHUNK_BLOCKS = 1 << 16
_CONVOLUTION_TAPS = 4
# Where a block keeps its float16 scales, and the ratio between them that centres its values.
_SCALES = {Type.Q4_0: {0: 1.0}, Type.Q4_K: {0: 1.0, 2: 7.5}, Type.Q6_K: {208: 1.0}}
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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
    linear_size: int = 0


LLAMA = Shape(
    "llama", layers=32, width=4096, hidden=11008, heads=32, key_heads=32, head_size=128,
    vocabulary=32_000, context=4096, matrices=Type.Q4_0, embedding=Type.Q4_0, output=Type.Q6_K,
)  # fmt: skip
QWEN35 = Shape(
    "qwen35", layers=24, width=1024, hidden=3584, heads=8, key_heads=2, head_size=256,
    vocabulary=248_320, context=262_144, matrices=Type.Q4_K, embedding=Type.Q6_K,
    attention_every=4, linear_heads=16, linear_size=128,
)  # fmt: skip


def _shrunk(shape: Shape) -> Shape:
    shape = replace(shape, layers=4, width=256, hidden=512, vocabulary=1024, context=4096)
    return replace(shape, heads=4, key_heads=2, head_size=64)


SHAPES = {
    "llama2-7b": LLAMA,
    "qwen35-0.8b": QWEN35,
    "llama-tiny": _shrunk(LLAMA),
    "qwen35-tiny": replace(_shrunk(QWEN35), linear_heads=4, linear_size=64),
}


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


def write_random_model(name: str, path: Path, seed: int = 0) -> Path:
    """`name` is one of `SHAPES`. Only a few megabytes of it are in memory at a time."""
    shape, random = SHAPES[name], np.random.default_rng(seed)
    writer, tensors = gguf.GGUFWriter(None, shape.architecture), list(tensors_of(shape))
    writer.add_name(f"random {name}")
    _add_shape(writer, shape)
    _add_tokenizer(writer, shape.vocabulary)
    for t in tensors:
        writer.add_tensor_info(t.name, t.shape, np.dtype(np.float32), t.nbytes, t.type)
    with atomically(path) as draft:
        write_in_chunks(writer, draft, (_chunks(tensor, random) for tensor in tensors))
    return path


def tensors_of(s: Shape) -> Iterator[Tensor]:
    yield Tensor("token_embd.weight", (s.vocabulary, s.width), s.embedding)
    for layer in range(s.layers):
        for tensor in _layer(s, attends=(layer + 1) % s.attention_every == 0):
            yield tensor._replace(name=f"blk.{layer}.{tensor.name}")
    yield Tensor("output_norm.weight", (s.width,))
    if s.output is not None:
        yield Tensor("output.weight", (s.vocabulary, s.width), s.output)


def _layer(s: Shape, attends: bool) -> Iterator[Tensor]:
    def matrix(name: str, rows: int, columns: int = s.width) -> Tensor:
        return Tensor(f"{name}.weight", (rows, columns), s.matrices)

    is_qwen = s.architecture == "qwen35"
    yield Tensor("attn_norm.weight", (s.width,))
    if attends:
        queries, keys = s.heads * s.head_size, s.key_heads * s.head_size
        yield matrix("attn_q", queries * (2 if is_qwen else 1))  # Qwen's has a gate for each query
        yield from (matrix(name, keys) for name in ("attn_k", "attn_v"))
        yield matrix("attn_output", s.width, queries)
        if is_qwen:
            yield from (Tensor(f"attn_{x}_norm.weight", (s.head_size,)) for x in "qk")
    else:
        inner = s.linear_heads * s.linear_size
        yield from (matrix("attn_qkv", 3 * inner), matrix("attn_gate", inner))
        yield from (matrix(name, s.linear_heads) for name in ("ssm_beta", "ssm_alpha"))
        yield Tensor("ssm_conv1d.weight", (3 * inner, _CONVOLUTION_TAPS), mean=0, spread=0.5)
        yield Tensor("ssm_a", (s.linear_heads,), mean=-0.5)  # negative, so that the state decays
        yield Tensor("ssm_dt.bias", (s.linear_heads,), mean=-2)
        yield Tensor("ssm_norm.weight", (s.linear_size,))
        yield matrix("ssm_out", s.width, inner)
    yield Tensor("post_attention_norm.weight" if is_qwen else "ffn_norm.weight", (s.width,))
    yield from (matrix(name, s.hidden) for name in ("ffn_gate", "ffn_up"))
    yield matrix("ffn_down", s.width, s.hidden)


def _add_shape(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_block_count(s.layers)
    writer.add_context_length(s.context)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.hidden)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.key_heads)
    writer.add_key_length(s.head_size)
    writer.add_value_length(s.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    if s.architecture == "qwen35":
        pairs = s.head_size // 8  # a quarter of each head turns
        writer.add_rope_dimension_count(2 * pairs)
        writer.add_rope_dimension_sections([(pairs + n) // 3 for n in (2, 1, 0)] + [0])
        writer.add_rope_freq_base(1e7)
        writer.add_full_attention_interval(s.attention_every)
        writer.add_ssm_conv_kernel(_CONVOLUTION_TAPS)
        writer.add_ssm_state_size(s.linear_size)
        writer.add_ssm_group_count(s.linear_heads)
        writer.add_ssm_time_step_rank(s.linear_heads)
        writer.add_ssm_inner_size(s.linear_heads * s.linear_size)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Text is read as bytes. The words that fill the vocabulary up only ever come out."""
    tokens = [*_CONTROLS, *sorted(ByteLevel.alphabet()), "Ġw"]
    tokens += [f"Ġw{number}" for number in range(len(tokens), size)]
    types = [gguf.TokenType.CONTROL if t in _CONTROLS else gguf.TokenType.NORMAL for t in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_merges(["Ġ w"])  # llama.cpp wants at least one
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _chunks(tensor: Tensor, random: np.random.Generator) -> Iterator[memoryview]:
    if tensor.type == Type.F32:
        yield random.normal(tensor.mean, tensor.spread, tensor.shape).astype(np.float32).data
        return
    # Drawing from a pool of finished blocks is far quicker than quantizing billions of values.
    pool = _pool(tensor.type, tensor.shape[-1])
    for start in range(0, tensor.blocks, _CHUNK_BLOCKS):
        count = min(_CHUNK_BLOCKS, tensor.blocks - start)
        yield pool.take(random.integers(len(pool), size=count), axis=0).data


@cache
def _pool(kind: Type, columns: int) -> Bytes:
    """Random blocks, scaled so that a row of `columns` values keeps its input's magnitude."""
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    signs = random.choice([-1.0, 1.0], (_POOL_BLOCKS, 1))

    def scale(by: float) -> None:
        for offset, ratio in _SCALES[kind].items():
            blocks[:, offset : offset + 2] = (signs * by * ratio).astype("<f2").view(np.uint8)

    scale(1)
    scale(columns**-0.5 / float(gguf.dequantize(blocks, kind).std()))
    return blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    try:
        path = write_random_model(asked.shape, asked.output, asked.seed)
    except LayershiftError as error:
        raise SystemExit(str(error)) from error
    print(f"Wrote {path} ({show_size(path.stat().st_size)})")


if __name__ == "__main__":
    main()
