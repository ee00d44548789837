"""A few rows of a matrix times one token, in float32, at the speed of memory."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from .decode import decode, first_column
from .fields import PANEL, spread, stack
from .formats import QUANTIZED
from .tiles import block_of, format_of, tile


def matvec_settings(type: str, columns: int) -> dict[str, Any]:
    """A program's threads share its rows' columns, so that even 4,096 rows fill a large card."""
    quantized = type in QUANTIZED
    warps = 8 if columns >= 2048 else 4 if columns >= 1024 else 2
    return {
        "ROWS": PANEL.value if quantized else 4,
        "THREADS": 32 * warps,
        "FORMAT": format_of(type),
        "num_warps": warps,
        "num_stages": 1,
        # Told that it may use this many registers, the assembler starts a turn's loads together.
        # Left alone, it saves a few by loading late, and the turn waits for memory twice.
        "maxnreg": 80 if type in ("Q4_0", "Q4_1") else 128,
    }


@triton.jit
def matvec(
    matrix: tl.tensor,
    codebook: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The products of ROWS rows, from the `first` on."""
    if FORMAT[1] == 1:
        row, sums = first + tl.arange(0, ROWS), tl.zeros((ROWS, 8 * THREADS), tl.float32)
        for start in range(0, columns, 8 * THREADS):
            column = start + tl.arange(0, 8 * THREADS)[None, :]
            weights = tile(matrix, codebook, row, rows, start, columns, 8 * THREADS, FORMAT)
            sums += weights.to(tl.float32) * tl.load(x + column, column < columns, 0)
        products = tl.sum(sums, 1)
    else:
        products = _panel_products(matrix, codebook, first // PANEL, columns, x, THREADS, FORMAT)
    return products


@triton.jit
def _panel_products(
    matrix: tl.tensor,
    codebook: tl.tensor,
    panel: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """A thread takes one part of four rows at a time.

    The first axis is the thread, and every load is [THREADS, 4]. All then have the same layout, and
    nothing passes between threads until the last line.
    """
    thread, four = tl.arange(0, THREADS)[:, None], tl.arange(0, 4)[None, :]
    lane = thread % 4 * 4 + four
    sums = tl.zeros((THREADS, 4), tl.float32)
    for start in range(0, columns // 32, THREADS // 4):
        wanted = start + thread // 4
        part = tl.minimum(wanted, columns // 32 - 1).to(tl.uint32)
        block = block_of(matrix, panel, part, columns, FORMAT)
        more = sums
        for run in tl.static_range(2):
            codes, scale, min = decode(block, lane, part % (FORMAT[1] // 32), codebook, run, FORMAT)
            tiny, factors = spread(codes)
            at = x + first_column(part, run, FORMAT[3]) + four
            xs = stack(tl.load(at), tl.load(at + 4), tl.load(at + 8), tl.load(at + 12))
            xs = xs.permute(0, 2, 1).reshape(THREADS, 1, 4, 4)
            dots = tl.sum((tiny * (xs * factors)).reshape(THREADS, 4, 16), 2)
            more += dots * 2.0**69 * scale
            more -= tl.sum(xs.reshape(THREADS, 1, 16), 2) * min
        sums = tl.where(wanted < columns // 32, more, sums)
    return tl.sum(sums.reshape(THREADS // 4, PANEL), 0)
