"""Qwen2, Qwen3 and Qwen3 MoE: Llama, with the biases or Q and K norms that their files hold."""

from __future__ import annotations

from .llama import Llama


class Qwen2(Llama):
    adjacent_pairs = False


class Qwen3(Qwen2):
    attention_tensors = ("attn_q_norm", "attn_k_norm")
