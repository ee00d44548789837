"""Decoders of the IQ1, IQ2 and IQ3 types, whose blocks hold indices into a codebook.

They follow the conventions of `decode.py`. A run is two *groups* of eight columns. A group has one
codebook entry of eight columns or two entries of four, and eight signs.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .fields import flags_to_bytes, half_at, number_at, small_float, stack, table_word, word_at

_ZERO = tl.constexpr(64)  # the code of a signed weight of 0


@triton.jit
def decode_iq(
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
    """The eighth sign makes the number of negative columns even."""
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
