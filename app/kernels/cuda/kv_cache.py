"""Triton functions that write and read a head's keys or values, in any cache type.

core/kv_layout.py describes the pages. PART is a `HeadPart` as a plain tuple: the bits, the run, the
padded columns, and the offsets of the codes and of the scales.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...core import kv_layout
from ..reference.operands import Paged

PAGE_ROWS = tl.constexpr(kv_layout.PAGE_ROWS)
_LARGEST = tl.constexpr(65504.0)  # of float16


def layout_of(rows: Paged) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The keys' part, the values' part and a head's bytes, as kernels take them."""
    assert rows.layout
    return tuple(rows.layout.keys), tuple(rows.layout.values), rows.layout.nbytes


@triton.jit
def hadamard(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Rotate the heads in [row, column], as the reference does. Doing so again undoes it."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    BLOCK: tl.constexpr = SIZE & -SIZE
    sign = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    for stage in tl.static_range(9):  # a head has at most 512 columns
        if 1 << stage < BLOCK:
            pairs = tl.reshape(x, (ROWS, COLUMNS // (2 << stage), 2, 1 << stage))
            sums = tl.sum(pairs, 2, keep_dims=True)
            differences = tl.sum(pairs * sign, 2, keep_dims=True)
            x = tl.reshape(tl.where(sign > 0, sums, differences), (ROWS, COLUMNS))
    return x * BLOCK**-0.5


@triton.jit
def _at(
    start: tl.tensor, line: tl.tensor, index: tl.tensor, COUNT: tl.constexpr, IS_KEYS: tl.constexpr
) -> tl.tensor:
    """Point to an element of a row, in a plane that has COUNT of them for each row."""
    return start + line + index * PAGE_ROWS if IS_KEYS else start + line * COUNT + index


@triton.jit
def _typed(address: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 32:
        pointer = address.to(tl.pointer_type(tl.float32))
    elif BITS == 16:
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.int8))
    return pointer


@triton.jit
def _clamp(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def write_row(
    head: tl.tensor,
    line: tl.tensor,
    x: tl.tensor,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
    IS_KEYS: tl.constexpr,
) -> None:
    """Write a key or a value, which has at least 32 columns and is 0 beyond SIZE."""
    BITS: tl.constexpr = PART[0]
    BLOCK: tl.constexpr = x.shape[0]
    index, codes = tl.arange(0, BLOCK), _typed(head + PART[3], BITS)
    if BITS < 8:
        x = tl.reshape(hadamard(x[None, :], SIZE), (BLOCK,))
        _write_nibbles(codes, _typed(head + PART[4], 16), line, x, PART, IS_KEYS)
    else:
        if BITS < 32:  # attention multiplies these as float16
            x = _clamp(x, _LARGEST)
        if BITS == 8:
            runs, run = tl.reshape(x, (BLOCK // PART[1], PART[1])), tl.arange(0, BLOCK // PART[1])
            scale = tl.max(tl.abs(runs), 1) / 127
            scales = _typed(head + PART[4], 32)
            tl.store(scales + run * PAGE_ROWS + line, scale, run * PART[1] < SIZE)
            x = tl.reshape(tl.floor(runs / tl.maximum(scale, 1e-30)[:, None] + 0.5), (BLOCK,))
        tl.store(_at(codes, line, index, SIZE, IS_KEYS), x, index < SIZE)


@triton.jit
def _write_nibbles(
    codes: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    x: tl.tensor,
    PART: tl.constexpr,
    IS_KEYS: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = PART[2]
    HALF: tl.constexpr = 1 << PART[0] - 1
    runs, run = tl.reshape(x, (BLOCK // PART[1], PART[1])), tl.arange(0, BLOCK // PART[1])
    most, least = tl.max(runs, 1), tl.min(runs, 1)
    extreme = tl.where(most >= -least, most, least)
    inverse = tl.where(tl.abs(extreme) > 1e-30, -HALF / extreme, 0.0)
    rounded = tl.minimum(tl.floor(runs * inverse[:, None] + 0.5), HALF - 1)
    scale = tl.sum(runs * rounded, 1) / tl.maximum(tl.sum(rounded * rounded, 1), 1.0)
    tl.store(
        scales + run * PAGE_ROWS + line, _clamp(scale, _LARGEST / HALF), run * PART[1] < COLUMNS
    )
    code = rounded.to(tl.int32)
    if PART[0] == 5:
        bits = (tl.reshape(code, (BLOCK // 8, 8)) & 1) << tl.arange(0, 8)[None, :]
        byte, plane = tl.arange(0, BLOCK // 8), codes + PAGE_ROWS * COLUMNS // 2
        tl.store(
            _at(plane, line, byte, COLUMNS // 8, IS_KEYS), tl.sum(bits, 1), byte < COLUMNS // 8
        )
        code >>= 1
    nibbles = (tl.reshape(code, (BLOCK // 32, 2, 16)) & 15) << 4 * tl.arange(0, 2)[None, :, None]
    pair, packed = tl.arange(0, BLOCK // 2), tl.reshape(tl.sum(nibbles, 1), (BLOCK // 2,))
    tl.store(_at(codes, line, pair, COLUMNS // 2, IS_KEYS), packed, pair < COLUMNS // 2)


@triton.jit
def read_tile(
    heads: tl.tensor,
    line: tl.tensor,
    seen: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
    IS_KEYS: tl.constexpr,
) -> tl.tensor:
    """Read keys as [column, key] or values as [key, column], in float16 unless they are float32.

    Rows that were never written may hold NaN. Such a key spoils only its own scores, which are
    dropped. Such a value must not be read, and is not `seen`.
    """
    BITS: tl.constexpr = PART[0]
    ACROSS: tl.constexpr = 1 if IS_KEYS else 0  # the axis of the keys
    index, lines = tl.expand_dims(tl.arange(0, BLOCK), ACROSS), tl.expand_dims(line, 1 - ACROSS)
    codes, there = tl.expand_dims(_typed(heads + PART[3], BITS), 1 - ACROSS), index < SIZE
    if not IS_KEYS:
        there &= seen[:, None]
    if BITS >= 8:
        x = tl.load(_at(codes, lines, index, SIZE, IS_KEYS), there, 0)
    else:
        pair = index // 32 * 16 + index % 16
        x = tl.load(_at(codes, lines, pair, PART[2] // 2, IS_KEYS), there, 0).to(tl.int32)
        x = x << 28 - index // 16 % 2 * 4 >> 28
        if BITS == 5:
            plane = codes + PAGE_ROWS * PART[2] // 2
            bits = tl.load(_at(plane, lines, index // 8, PART[2] // 8, IS_KEYS), there, 0)
            x = 2 * x + (bits.to(tl.int32) >> index % 8 & 1)
    if BITS <= 8:
        RUNS: tl.constexpr = (BLOCK + PART[1] - 1) // PART[1]
        KEYS: tl.constexpr = line.shape[0]
        run, start = tl.arange(0, RUNS)[:, None], _typed(heads + PART[4], 32 if BITS == 8 else 16)
        at, is_there = run * PAGE_ROWS + line[None, :], (run * PART[1] < SIZE) & seen[None, :]
        scales = tl.load(start[None, :] + at, is_there, 0)
        if BITS < 8:
            x = x.to(tl.float16)
        if IS_KEYS:
            runs = tl.reshape(x, (RUNS, BLOCK // RUNS, KEYS)) * scales[:, None, :]
        else:
            runs = tl.reshape(x, (KEYS, RUNS, BLOCK // RUNS)) * tl.trans(scales)[:, :, None]
        x = tl.reshape(runs.to(tl.float16), x.shape)
    return x
