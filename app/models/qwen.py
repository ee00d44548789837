"""Qwen2, Qwen3 and Qwen3 MoE: Llama, with the biases or Q and K norms that their files hold."""

from __future__ import annotations

from .llama import Llama


class Qwen2(Llama, names=["qwen2"]):
    adjacent_pairs = False


class Qwen3(Qwen2, names=["qwen3", "qwen3moe"]):
    attention_tensors = ("attn_q_norm", "attn_k_norm")
