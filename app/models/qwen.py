"""Qwen2, Qwen3 and Qwen3 MoE: Llama, with the biases or Q and K norms that their files hold."""

from __future__ import annotations

from .llama import Llama


class Qwen(Llama):
    adjacent_pairs = False
