"""Turns experts from the CPU's layout into the GPU's, in place, after a plain copy.

Both keep quantized matrices in the same panels. But for some types the CPU also moves bits within
words (`regroup` in cpu/native/pack.c), and that is undone here, so that the host does no work.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.weights import Weight
from .common import PANEL, unspecialized_kernel
from .formats import QUANTIZED, packed_bytes
from .launch import launch

# How a type's words are regrouped; and in a block, the first one's byte, their distance and count.
_SECTIONS = {
    "Q5_0": [("flags", 2, 4, 1)],
    "Q5_1": [("flags", 4, 4, 1)],
    "Q1_0": [("flags", 2, 4, 4)],
    "Q2_0": [("pairs", 2, 4, 4)],
    "IQ2_XXS": [("signs", 6, 8, 8)],
    "IQ2_XS": [("indices and signs", 2, 8, 8)],
    "IQ2_S": [("flags", 34, 4, 8), ("pairs", 66, 4, 2)],
    "IQ3_XXS": [("signs", 66, 4, 8)],
    "IQ3_S": [("flags", 66, 4, 10)],
}
_WORDS = tl.constexpr(1024)


def is_regrouped(weight: Weight) -> bool:
    return weight.type in _SECTIONS


def ungroup(weight: Weight, addresses: Tensor, offset: int) -> None:
    """Convert the matrix that lies `offset` bytes after each of these addresses."""
    for kind, first, step, count in _SECTIONS.get(weight.type, ()):
        nbytes = QUANTIZED[weight.type].nbytes
        words = packed_bytes(weight) // nbytes * count
        grid = triton.cdiv(words, _WORDS.value), len(addresses)
        launch(_ungroup, grid, addresses, offset, words, nbytes, first, step, count, KIND=kind)


@triton.jit
def _swap_bits(x: tl.tensor, MASK: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tensor:
    differing = (x ^ x >> DISTANCE) & MASK
    return x ^ differing ^ differing << DISTANCE


@unspecialized_kernel
def _ungroup(
    addresses: tl.tensor,
    offset: tl.tensor,
    words: tl.tensor,
    block_bytes: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    word = tl.program_id(0) * _WORDS + tl.arange(0, _WORDS)
    exists, row, field = word < words, word % PANEL, word // PANEL
    byte = (field // count * block_bytes + first + field % count * step) * PANEL + 4 * row
    at = (tl.load(addresses + tl.program_id(1)) + offset + byte).to(tl.pointer_type(tl.uint32))
    x = tl.load(at + PANEL if KIND == "indices and signs" else at, exists)
    if KIND == "pairs":
        x = _swap_bits(_swap_bits(x, 0xF0F0, 12), 0xCC00CC, 6)
    else:
        x = _swap_bits(_swap_bits(x, 0xCCCC, 14), 0xAA00AA, 7)
    if KIND == "signs":
        flags, x = x, tl.zeros_like(x)
        for group in tl.static_range(4):
            x |= (flags >> 8 * group & 127) << 7 * group
            x |= (flags >> (8 * group + 7) & 1) << (28 + group)
    if KIND == "indices and signs":
        low, high = tl.load(at, exists), (x & 0x7F7F7F7F) << 1 | (x >> 7 & 0x01010101)
        tl.store(at + PANEL, _swap_bits(low >> 16 | high >> 16 << 16, 0xFF00, 8), exists)
        x = _swap_bits((low & 0xFFFF) | high << 16, 0xFF00, 8)
    tl.store(at, x, exists)
