"""One small decoder per quantized type. Offsets are those of a block in the file.

A *run* is 16 columns of a row, where weight = scale * code - min. A *part* is the two runs that
share four words of a block, so that one thread uses all that it loads. Arguments are 2-D and
broadcast against each other; codes gain an axis of four words, with a code in each byte.
"""

from __future__ import annotations

import struct

import triton
import triton.language as tl

from . import formats
from .decode_iq import decode_iq
from .fields import (
    PANEL,
    bits,
    byte_at,
    e4m3,
    flags_to_bytes,
    half_at,
    levels,
    small_float,
    stack,
    word_at,
    words_at,
)

# As four words, and raised so that no level is negative.
IQ4_LEVELS = tl.constexpr(struct.unpack("<4I", bytes(n + 128 for n in formats.IQ4_LEVELS)))
FP4_LEVELS = tl.constexpr(struct.unpack("<4I", bytes(n + 12 for n in formats.FP4_LEVELS)))


@triton.jit
def first_column(part: tl.tensor, run: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    return part // (GAP // 16) * (2 * GAP) + part % (GAP // 16) * 16 + run * GAP


@triton.jit
def decode(
    block: tl.tensor,
    lane: tl.tensor,
    part: tl.tensor,
    codebook: tl.tensor,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """The codes, scale and min of a run. `lane` is a row of the panel, `part` one of the block."""
    TYPE: tl.constexpr = FORMAT[0]
    if codebook is not None:
        codes, scale, min = decode_iq(block, lane, part, codebook, RUN, TYPE)
    elif TYPE == "Q8_0":
        codes = words_at(block, lane, 2 + 16 * RUN) ^ 0x80808080
        scale = half_at(block, lane, 0)
        min = 128 * scale
    elif TYPE == "Q4_0":
        scale = half_at(block, lane, 0)
        codes, scale, min = _nibbles(words_at(block, lane, 2), scale, 8 * scale, RUN)
    elif TYPE == "Q4_1":
        scale, min = half_at(block, lane, 0), -half_at(block, lane, 2)
        codes, scale, min = _nibbles(words_at(block, lane, 4), scale, min, RUN)
    elif TYPE == "Q5_0":
        codes = _five_bits(block, lane, 2, RUN)
        scale = half_at(block, lane, 0)
        min = 16 * scale
    elif TYPE == "Q5_1":
        codes = _five_bits(block, lane, 4, RUN)
        scale, min = half_at(block, lane, 0), -half_at(block, lane, 2)
    elif TYPE == "Q2_K":
        codes, scale, min = _q2_k(block, lane, part, RUN)
    elif TYPE == "Q3_K":
        codes, scale, min = _q3_k(block, lane, part, RUN)
    elif TYPE == "Q4_K":
        scale, min = _six_bit_scales(block, lane, part, RUN)
        codes, scale, min = _nibbles(words_at(block, lane, 16 + 16 * part), scale, min, RUN)
    elif TYPE == "Q5_K":
        high = bits(words_at(block, lane, 16 + part % 2 * 16, part // 2 * 2), RUN, 1)
        codes = bits(words_at(block, lane, 48 + 16 * part), 4 * RUN, 4) | high << 4
        scale, min = _six_bit_scales(block, lane, part, RUN)
    elif TYPE == "Q6_K":
        codes, scale, min = _q6_k(block, lane, part, RUN)
    elif TYPE == "IQ4_NL":
        codes = levels(words_at(block, lane, 2), RUN, IQ4_LEVELS)
        scale = half_at(block, lane, 0)
        min = 128 * scale
    elif TYPE == "IQ4_XS":
        codes, scale, min = _iq4_xs(block, lane, part, RUN)
    elif TYPE == "NVFP4":
        codes, scale, min = _nvfp4(block, lane, part, RUN)
    elif TYPE == "Q1_0":
        codes = flags_to_bytes(_fields(word_at(block, lane, 2 + 4 * part) >> 16 * RUN, 4), 1)
        scale = half_at(block, lane, 0)
        min = scale
    elif TYPE == "Q2_0":
        byte = _fields(word_at(block, lane, 2 + 8 * part + 4 * RUN), 8) & 255
        byte |= byte << 12
        codes = (byte | byte << 6) & 0x03030303
        scale = half_at(block, lane, 0)
        min = scale
    elif TYPE == "TQ1_0":
        codes = _ternary_digits(block, lane, part, RUN)
        scale = half_at(block, lane, 52)
        min = scale
    elif TYPE == "TQ2_0":
        codes = _two_bits(block, lane, part, 0, RUN)
        scale = half_at(block, lane, 64)
        min = scale
    else:
        tl.static_assert(TYPE == "MXFP4")
        codes = levels(words_at(block, lane, 1), RUN, FP4_LEVELS)
        scale = (tl.load(block + lane).to(tl.uint32) << 23).to(tl.float32, bitcast=True) * 0.5
        min = 12 * scale
    return codes, scale, min


@triton.jit
def _nibbles(words: tl.tensor, scale: tl.tensor, min: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """High nibbles stay where they are, which saves a shift, and count a sixteenth each."""
    return words & 0x0F0F0F0F * 16**RUN, scale * 16.0**-RUN, min


@triton.jit
def _fields(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The word moved down by 0, 1, 2 and 3 times BITS, along a third axis."""
    return word.reshape(word.shape[0], word.shape[1], 1) >> BITS * tl.arange(0, 4)


@triton.jit
def _five_bits(
    block: tl.tensor, lane: tl.tensor, OFFSET: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """A word of fifth bits, then nibbles."""
    high = flags_to_bytes(_fields(word_at(block, lane, OFFSET) >> 16 * RUN, 4), 4)
    return bits(words_at(block, lane, OFFSET + 4), 4 * RUN, 4) | high


@triton.jit
def _two_bits(
    block: tl.tensor, lane: tl.tensor, part: tl.tensor, OFFSET: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    words = words_at(block, lane, OFFSET + part // 4 * 32 + part % 2 * 16, part % 4 // 2 * 4)
    return bits(words, 2 * RUN, 2)


@triton.jit
def _q2_k(block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    both = byte_at(block, lane, part // 2 * 4, part % 2 + 2 * RUN)
    scale = half_at(block, lane, 80) * small_float(both & 15)
    min = half_at(block, lane, 82) * small_float(both >> 4)
    return _two_bits(block, lane, part, 16, RUN), scale, min


@triton.jit
def _q3_k(block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    third = bits(words_at(block, lane, part % 2 * 16, part // 2 * 2), RUN, 1)
    byte = part % 2 + 2 * RUN
    low = byte_at(block, lane, 96 + part % 4 // 2 * 4, byte) >> part // 4 * 4 & 15
    high = byte_at(block, lane, 104, byte) >> part // 2 * 2 & 3
    scale = half_at(block, lane, 108) * (small_float(low | high << 4) - 32)
    return _two_bits(block, lane, part, 32, RUN) | third << 2, scale, 4 * scale


@triton.jit
def _six_bit_scales(
    block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr
) -> tl.tuple:
    """Q4_K and Q5_K: eight scales and eight mins, of six bits each, in twelve bytes."""
    scales, mins, rest = word_at(block, lane, 4), word_at(block, lane, 8), word_at(block, lane, 12)
    scales = tl.where(part < 4, scales, rest & 0x0F0F0F0F | scales >> 2 & 0x30303030)
    mins = tl.where(part < 4, mins, rest >> 4 & 0x0F0F0F0F | mins >> 2 & 0x30303030)
    shift = part % 4 // 2 * 16 + 8 * RUN
    scale = half_at(block, lane, 0) * small_float(scales >> shift & 63)
    return scale, half_at(block, lane, 2) * small_float(mins >> shift & 63)


@triton.jit
def _q6_k(block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    high = words_at(block, lane, 128 + part // 4 * 32 + part % 2 * 16, part % 4 // 2 * 2)
    codes = bits(words_at(block, lane, 16 * part), 4 * RUN, 4) | bits(high, 4 * RUN, 2) << 4
    signed = byte_at(block, lane, 192 + part // 4 * 8 + 4 * RUN, part % 4)
    scale = half_at(block, lane, 208) * (small_float(signed ^ 128) - 128)
    return codes, scale, 32 * scale


@triton.jit
def _iq4_xs(block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    highs = tl.load((block + 2 * PANEL).to(tl.pointer_type(tl.uint16)) + lane).to(tl.uint32)
    six_bits = word_at(block, lane, 4) >> 4 * part & 15 | (highs >> 2 * part & 3) << 4
    scale = half_at(block, lane, 0) * (small_float(six_bits) - 32)
    return levels(words_at(block, lane, 8 + 16 * part), RUN, IQ4_LEVELS), scale, 128 * scale


@triton.jit
def _nvfp4(block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """A run has an 8-bit float for a scale, and eight bytes of nibbles."""
    first = 4 + 16 * part + 8 * RUN
    a, b = word_at(block, lane, first), word_at(block, lane, first + 4)
    byte = byte_at(block, lane, 0, 2 * part + RUN)
    scale = e4m3(tl.where(byte == 0x7F, 0, byte & 0x7F)) * 0.5  # llama.cpp reads NaN as 0
    return levels(stack(a, b, a >> 4, b >> 4), 0, FP4_LEVELS), scale, 12 * scale


@triton.jit
def _ternary_digits(
    block: tl.tensor, lane: tl.tensor, part: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """TQ1_0: a byte is a fraction of 256 whose first five digits in base 3 are codes.

    The digits of 32 bytes come first, then those of 16 more, then four each of the last four bytes.
    """
    run = 2 * part + RUN
    offset = tl.where(run < 10, 16 * RUN, 32)
    a, b = _digits(block, lane, run, offset, 0), _digits(block, lane, run, offset, 1)
    return stack(a, b, _digits(block, lane, run, offset, 2), _digits(block, lane, run, offset, 3))


@triton.jit
def _digits(
    block: tl.tensor, lane: tl.tensor, run: tl.tensor, offset: tl.tensor, WORD: tl.constexpr
) -> tl.tensor:
    """One of the four words of a TQ1_0 run's codes."""
    word = word_at(block, lane, tl.where(run == 15, 48, offset + 4 * WORD))
    digit = tl.where(run == 15, WORD, tl.where(run < 10, run // 2, run - 10))
    power = tl.where(digit == 4, 81, 0x1B090301 >> 8 * (digit & 3) & 255).to(tl.uint32)
    even = ((word & 0x00FF00FF) * power & 0x00FF00FF) * 3
    odd = ((word >> 8 & 0x00FF00FF) * power & 0x00FF00FF) * 3
    return even >> 8 & 0x00030003 | odd & 0x03000300
