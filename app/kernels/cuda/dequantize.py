"""One small dequantizer per quantized type. Offsets are those of a block in the file.

A *run* is 16 columns of a row, where weight = scale * code - min. A *part* is the two runs that
share four words of a block, so that one thread uses all that it loads. Arguments are 2-D and
broadcast against each other; codes gain an axis of four words, with a code in each byte.

The blocks of the IQ1, IQ2 and IQ3 types hold indices into a codebook. There a run is two *groups*
of eight columns, each with eight signs and one codebook entry of eight columns or two of four.
"""

from __future__ import annotations

import struct

import triton
import triton.language as tl

from . import formats
from .common import (
    PANEL,
    bits,
    byte_at,
    e4m3,
    flags_to_bytes,
    half_at,
    levels,
    number_at,
    small_float,
    stack,
    table_word,
    word_at,
    words_at,
)

# The tables as four words, offset so that no level is negative.
IQ4_LEVELS = tl.constexpr(struct.unpack("<4I", bytes(n + 128 for n in formats.IQ4_LEVELS)))
FP4_LEVELS = tl.constexpr(struct.unpack("<4I", bytes(n + 12 for n in formats.FP4_LEVELS)))
_ZERO = tl.constexpr(64)  # the code of a signed weight of 0


@triton.jit
def first_column(part: tl.tensor, run: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    return part // (GAP // 16) * (2 * GAP) + part % (GAP // 16) * 16 + run * GAP


@triton.jit
def dequantize(
    block: tl.tensor,
    lane: tl.tensor,
    part: tl.tensor,
    codebook: tl.tensor,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """Load a run's codes, scale and min. `lane` is a row of the panel, `part` one of the block."""
    TYPE: tl.constexpr = FORMAT[0]
    if codebook is not None:
        codes, scale, min = _dequantize_iq(block, lane, part, codebook, RUN, TYPE)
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
        four = table_word(block.to(tl.pointer_type(tl.uint32)), lane // 4)  # see mma.py
        scale = ((four >> lane % 4 * 8 & 255) << 23).to(tl.float32, bitcast=True) * 0.5
        min = 12 * scale
    return codes, scale, min


@triton.jit
def _nibbles(words: tl.tensor, scale: tl.tensor, min: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """Mask a run's nibbles. High ones stay in place, which saves a shift; the scale makes up."""
    return words & 0x0F0F0F0F * 16**RUN, scale * 16.0**-RUN, min


@triton.jit
def _fields(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The word moved down by 0, 1, 2 and 3 times BITS, along a third axis."""
    return word.reshape(word.shape[0], word.shape[1], 1) >> BITS * tl.arange(0, 4)


@triton.jit
def _five_bits(
    block: tl.tensor, lane: tl.tensor, OFFSET: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Load 5-bit codes, which are stored as a word of fifth bits and then nibbles."""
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


@triton.jit
def _dequantize_iq(
    block: tl.tensor,
    lane: tl.tensor,
    part: tl.tensor,
    codebook: tl.tensor,
    RUN: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tuple:
    book = codebook.to(tl.pointer_type(tl.uint32))
    a, b = _group(block, lane, part, book, 2 * RUN, TYPE)
    c, d = _group(block, lane, part, book, 2 * RUN + 1, TYPE)
    if TYPE == "IQ1_S":
        steps, unit = word_at(block, lane, 34 + part // 2 * 4) >> part % 2 * 16 + 12 & 7, 0.125
    elif TYPE == "IQ1_M":
        steps, unit = number_at(block, lane, 48, part // 2, 16) >> part % 2 * 6 + 3 * RUN & 7, 0.125
    elif TYPE == "IQ2_XXS":
        steps, unit = word_at(block, lane, 6 + 8 * part) >> 28, 0.125
    elif TYPE == "IQ2_XS":
        steps, unit = number_at(block, lane, 66, part, 8) >> 4 * RUN & 15, 0.125
    elif TYPE == "IQ2_S":
        steps, unit = number_at(block, lane, 74, part, 8) >> 4 * RUN & 15, 0.125
    elif TYPE == "IQ3_XXS":
        steps, unit = word_at(block, lane, 66 + 4 * part) >> 28, 0.25
    else:
        steps, unit = number_at(block, lane, 106, part, 4), 1.0
    whole = _iq1_m_scale(block, lane) if TYPE == "IQ1_M" else half_at(block, lane, 0)
    scale = whole * unit * small_float(2 * steps + 1)
    return stack(a, b, c, d), scale, scale * (9 if TYPE == "IQ1_S" or TYPE == "IQ1_M" else _ZERO)


@triton.jit
def _group(
    block: tl.tensor,
    lane: tl.tensor,
    part: tl.tensor,
    book: tl.tensor,
    GROUP: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tuple:
    """The two words of codes for one of a part's four groups."""
    if TYPE == "IQ1_S":
        high = number_at(block, lane, 34, part, 16)
        index = _byte(word_at(block, lane, 2 + 4 * part), GROUP) | (high >> 3 * GROUP & 7) << 8
        codes = _in_eighths(book, index, high >> 15)
    elif TYPE == "IQ1_M":
        high = number_at(block, lane, 32, part, 16) >> 4 * GROUP
        index = _byte(word_at(block, lane, 4 * part), GROUP) | (high & 7) << 8
        codes = _in_eighths(book, index, high >> 3 & 1)
    elif TYPE == "IQ2_XXS":
        index = _byte(word_at(block, lane, 2 + 8 * part), GROUP)
        signs = _with_eighth_sign(word_at(block, lane, 6 + 8 * part) >> 7 * GROUP & 127)
        codes = _signed(book, 2 * index, 2 * index + 1, signs)
    elif TYPE == "IQ2_XS":
        both = word_at(block, lane, 2 + 8 * part + GROUP // 2 * 4) >> GROUP % 2 * 16
        index, signs = both & 511, _with_eighth_sign(both >> 9 & 127)
        codes = _signed(book, 2 * index, 2 * index + 1, signs)
    elif TYPE == "IQ2_S":
        high = number_at(block, lane, 66, part, 8) >> 2 * GROUP & 3
        index = _byte(word_at(block, lane, 2 + 4 * part), GROUP) | high << 8
        signs = word_at(block, lane, 34 + 4 * part) >> 8 * GROUP
        codes = _signed(book, 2 * index, 2 * index + 1, signs)
    else:
        low = word_at(block, lane, 2 + 8 * part + GROUP // 2 * 4) >> GROUP % 2 * 16
        if TYPE == "IQ3_XXS":
            signs = _with_eighth_sign(word_at(block, lane, 66 + 4 * part) >> 7 * GROUP & 127)
            codes = _signed(book, _byte(low, 0), _byte(low, 1), signs)
        else:
            tl.static_assert(TYPE == "IQ3_S")
            high = number_at(block, lane, 66, part, 8) >> 2 * GROUP
            first, second = _byte(low, 0) | (high & 1) << 8, _byte(low, 1) | (high & 2) << 7
            codes = _signed(book, first, second, word_at(block, lane, 74 + 4 * part) >> 8 * GROUP)
    return codes


@triton.jit
def _byte(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return word >> 8 * INDEX & 255


@triton.jit
def _with_eighth_sign(seven: tl.tensor) -> tl.tensor:
    """Add the eighth sign, which makes the number of negative columns even."""
    parity = 0x6996 >> ((seven ^ seven >> 4) & 15) & 1  # that constant lists each nibble's parity
    return seven | parity << 7


@triton.jit
def _signed(book: tl.tensor, first: tl.tensor, second: tl.tensor, signs: tl.tensor) -> tl.tuple:
    """Two words of the codebook, as `_ZERO` plus or minus each byte."""
    return _negated(table_word(book, first), signs), _negated(table_word(book, second), signs >> 4)


@triton.jit
def _negated(magnitudes: tl.tensor, signs: tl.tensor) -> tl.tensor:
    ones = flags_to_bytes(signs)
    return ((magnitudes | 0x01010101 * _ZERO) ^ ones * 127) + ones


@triton.jit
def _in_eighths(book: tl.tensor, index: tl.tensor, is_lowered: tl.tensor) -> tl.tuple:
    """An IQ1 weight is -1, 0 or 1, plus or minus an eighth. Codes count in eighths, from -9."""
    raised = 0x02020202 - is_lowered * 0x02020202
    return table_word(book, 2 * index) * 8 + raised, table_word(book, 2 * index + 1) * 8 + raised


@triton.jit
def _iq1_m_scale(block: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """IQ1_M keeps its float16 scale in the top nibbles of four 16-bit fields."""
    a, b = word_at(block, lane, 48), word_at(block, lane, 52)
    half = a >> 12 & 0xF | a >> 24 & 0xF0 | b >> 4 & 0xF00 | b >> 16 & 0xF000
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
