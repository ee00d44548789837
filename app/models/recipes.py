"""Each architecture's settings and tensor names in a safetensors checkpoint."""

from collections.abc import Callable, Iterator
from functools import partial

from ..core.errors import ModelError
from ..files.checkpoint import Checkpoint
from ..files.config import Config
from ..files.recipe import Metadata, Recipe, Tensor
from ..files.rope_config import rope_divisors, rope_metadata
from .dflash import VARIANTS as DFLASH_VARIANTS

# The tensors of one layer's feed-forward half, given its prefix in the checkpoint and in the GGUF.
FeedForward = Callable[[Config, Checkpoint, str, str], Iterator[Tensor]]


def _heads(config: Config) -> tuple[int, int, int]:
    """Query heads, key and value heads, and the size of each."""
    heads = config.count("num_attention_heads")
    size = config.count("head_dim", config.count("hidden_size") // heads)
    if size % 2:
        raise ModelError(f"{config.path} gives heads the odd size {size}. Correct the file.")
    return heads, config.count("num_key_value_heads", heads), size


def _llama_metadata(config: Config) -> Metadata:
    config.require("hidden_act", "silu", "swish")
    heads, kv_heads, head_size = _heads(config)
    context = config.count("max_position_embeddings", 2048)
    metadata: Metadata = {
        "block_count": config.count("num_hidden_layers"),
        # A GGUF `llama` has no sliding window, so it equals Mistral 0.1 only within the window.
        "context_length": min(context, config.count("sliding_window", context)),
        "vocab_size": config.count("vocab_size"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }
    if config.get("num_local_experts"):
        metadata["expert_count"] = config.count("num_local_experts")
        metadata["expert_used_count"] = config.count("num_experts_per_tok")
    return metadata | rope_metadata(config, head_size)


def _granite_metadata(config: Config) -> Metadata:
    return _llama_metadata(config) | {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


def _module(
    checkpoint: Checkpoint, theirs: str, ours: str, *shape: int, rope_head: int = 0
) -> Iterator[Tensor]:
    """A module's weight, and its bias if it has one."""
    weight = checkpoint.take(f"{theirs}.weight", shape)
    yield Tensor(f"{ours}.weight", shape, (weight,), rope_head)
    if f"{theirs}.bias" in checkpoint:
        bias = checkpoint.take(f"{theirs}.bias", shape[:1])
        yield Tensor(f"{ours}.bias", shape[:1], (bias,), rope_head)


def _layers(
    ffn: FeedForward, config: Config, checkpoint: Checkpoint, prefix: str, is_qwen: bool = False
) -> Iterator[Tensor]:
    """Qwen's have Q and K norms, and keep the checkpoint's order of rotary pairs."""
    module, width = partial(_module, checkpoint), config.count("hidden_size")
    heads, kv_heads, size = _heads(config)
    turned = partial(module, rope_head=0 if is_qwen else size)
    for layer in range(config.count("num_hidden_layers")):
        theirs, ours = f"{prefix}layers.{layer}", f"blk.{layer}"
        attn = f"{theirs}.self_attn"
        yield from module(f"{theirs}.input_layernorm", f"{ours}.attn_norm", width)
        yield from turned(f"{attn}.q_proj", f"{ours}.attn_q", heads * size, width)
        yield from turned(f"{attn}.k_proj", f"{ours}.attn_k", kv_heads * size, width)
        yield from module(f"{attn}.v_proj", f"{ours}.attn_v", kv_heads * size, width)
        for name in ("q_norm", "k_norm") * is_qwen:
            yield from module(f"{attn}.{name}", f"{ours}.attn_{name}", size)
        yield from module(f"{attn}.o_proj", f"{ours}.attn_output", width, heads * size)
        yield from module(f"{theirs}.post_attention_layernorm", f"{ours}.ffn_norm", width)
        yield from ffn(config, checkpoint, theirs, ours)
    yield from module(f"{prefix}norm", "output_norm", width)


def _decoder(ffn: FeedForward, config: Config, checkpoint: Checkpoint) -> Iterator[Tensor]:
    module = partial(_module, checkpoint)
    width, vocabulary = config.count("hidden_size"), config.count("vocab_size")
    if (divisors := rope_divisors(config, _heads(config)[2])) is not None:
        yield Tensor("rope_freqs.weight", divisors.shape, (divisors,))
    yield from module("model.embed_tokens", "token_embd", vocabulary, width)
    yield from _layers(ffn, config, checkpoint, "model.")
    # A head that is stored is used, tied or not; a GGUF without one reads the embedding.
    if "lm_head.weight" in checkpoint or not config.get("tie_word_embeddings"):
        yield from module("lm_head", "output", vocabulary, width)


def _dense(config: Config, checkpoint: Checkpoint, theirs: str, ours: str) -> Iterator[Tensor]:
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    yield from _module(checkpoint, f"{theirs}.mlp.gate_proj", f"{ours}.ffn_gate", inner, width)
    yield from _module(checkpoint, f"{theirs}.mlp.up_proj", f"{ours}.ffn_up", inner, width)
    yield from _module(checkpoint, f"{theirs}.mlp.down_proj", f"{ours}.ffn_down", width, inner)


def _experts(config: Config, checkpoint: Checkpoint, theirs: str, ours: str) -> Iterator[Tensor]:
    """Mixtral stores a matrix per expert; Granite stacks them, with gate and up in one."""
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    count, moe = config.count("num_local_experts"), f"{theirs}.block_sparse_moe"
    if f"{moe}.input_linear.weight" in checkpoint:
        router = checkpoint.take(f"{moe}.router.layer.weight", (count, width))
        fused = checkpoint.take(f"{moe}.input_linear.weight", (count, 2 * inner, width))
        halves = [fused.cut(half * inner, inner) for half in range(2 * count)]
        gate, up = halves[0::2], halves[1::2]
        down = [checkpoint.take(f"{moe}.output_linear.weight", (count, width, inner))]
    else:
        router = checkpoint.take(f"{moe}.gate.weight", (count, width))
        experts = [f"{moe}.experts.{expert}" for expert in range(count)]
        gate = [checkpoint.take(f"{expert}.w1.weight", (inner, width)) for expert in experts]
        up = [checkpoint.take(f"{expert}.w3.weight", (inner, width)) for expert in experts]
        down = [checkpoint.take(f"{expert}.w2.weight", (width, inner)) for expert in experts]
    # Rounding the router would change which experts are chosen.
    yield Tensor(f"{ours}.ffn_gate_inp.weight", (count, width), (router,), exact=True)
    yield Tensor(f"{ours}.ffn_gate_exps.weight", (count, inner, width), tuple(gate))
    yield Tensor(f"{ours}.ffn_up_exps.weight", (count, inner, width), tuple(up))
    yield Tensor(f"{ours}.ffn_down_exps.weight", (count, width, inner), tuple(down))


def _dflash_taps(config: Config) -> list[int]:
    taps = config.section("dflash_config").get("target_layer_ids", config.get("target_layer_ids"))
    if not (isinstance(taps, list) and taps and all(type(t) is int and t >= 0 for t in taps)):
        raise ModelError(
            f"{config.path} needs a list of layers for dflash_config.target_layer_ids."
        )
    return taps


def _dflash_metadata(config: Config) -> Metadata:
    own = config.section("dflash_config")
    for key, variant in DFLASH_VARIANTS.items():
        if any(key in name for name in (*config.values, *own.values)):
            raise ModelError(f"{config.path} describes {variant}. Use a plain DFlash draft.")
    own.require("attention_value_scale")
    metadata = _llama_metadata(config) | {
        "block_size": own.count("block_size", config.count("block_size", 16)),
        "target_layers": [tap + 1 for tap in _dflash_taps(config)],
        "attention.causal": bool(config.get("is_causal", own.get("causal"))),
    }
    if own.get("input_embedding_scale"):
        metadata["embedding_scale"] = own.number("input_embedding_scale")
    return metadata


def _dflash(config: Config, checkpoint: Checkpoint) -> Iterator[Tensor]:
    width = config.count("hidden_size")
    if (divisors := rope_divisors(config, _heads(config)[2])) is not None:
        yield Tensor("rope_freqs.weight", divisors.shape, (divisors,))
    yield from _module(checkpoint, "fc", "fc", width, len(_dflash_taps(config)) * width)
    yield from _module(checkpoint, "hidden_norm", "enc.output_norm", width)
    yield from _layers(_dense, config, checkpoint, "", is_qwen=True)


def _dflash_mask(config: Config) -> Metadata:
    """A draft has no tokenizer of its own."""
    return {"tokenizer.ggml.mask_token_id": config.section("dflash_config").count("mask_token_id")}


# By the class or the `model_type` in config.json.
RECIPES = {
    "DFlashDraftModel": Recipe("dflash", _dflash_metadata, _dflash, _dflash_mask),
    "llama": Recipe("llama", _llama_metadata, partial(_decoder, _dense)),
    "mistral": Recipe("llama", _llama_metadata, partial(_decoder, _dense)),
    "mixtral": Recipe("llama", _llama_metadata, partial(_decoder, _experts)),
    "granite": Recipe("granite", _granite_metadata, partial(_decoder, _dense)),
    "granitemoe": Recipe("granitemoe", _granite_metadata, partial(_decoder, _experts)),
}
