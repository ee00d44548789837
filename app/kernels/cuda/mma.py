"""The inner loop for 2 to 32 tokens: 32 rows of a matrix on tensor cores, at the speed of memory.

Each thread loads just the weights and values that its tensor-core operands hold, so nothing passes
between threads before the last sum. A thread takes one *part* (32 columns) of four rows, and of
every eighth token. A warp thereby takes 128 columns, and is the batch axis of `tl.dot`.

The reshapes below only rename registers, provided that Triton lays the operands out with four
columns to a thread. It derives that from the narrowest load, so none may be under 16 bits.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .activations import RUN
from .common import INTERPRETED, PANEL, e4m3
from .dequantize import dequantize, first_column
from .tiles import block_of

ROWS = tl.constexpr(32)
WARP_COLUMNS = 128
_LIFT = tl.constexpr(16.0)  # keeps the smallest scales out of float16's subnormal range


@triton.jit
def mma(
    matrix: tl.tensor,
    codebook: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x: tl.tuple,
    slot: tl.tensor,
    unit: tl.tensor,
    SLOTS: tl.constexpr,
    WARPS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Multiply the rows from `first` on by these slots of x, whose largest units are `unit`.

    The result is [row, token]. Rows beyond the matrix repeat others.
    """
    TOKENS: tl.constexpr = slot.shape[0]
    thread = tl.arange(0, 32 * WARPS)[:, None]
    panel, quad = first // PANEL + thread // 16 % 2, thread // 4 % 4 * 4
    tokens = ()
    for eight in tl.static_range(0, TOKENS, 8):
        is_own = tl.arange(0, TOKENS)[None, :] == eight + thread // 4 % 8
        own = tl.sum(tl.where(is_own, slot[None, :], 0), 1)[:, None]
        inverse = 1 / tl.sum(tl.where(is_own, unit[None, :], 0.0), 1)[:, None]
        tokens += ((x.halves + own * 8, x.units + own, inverse),)  # type: ignore[assignment]
    sums = tl.zeros((WARPS, ROWS, TOKENS), tl.float32)
    for start in range(0, columns // 32, 4 * WARPS):
        wanted = start + thread // 32 * 4 + thread % 4
        part, exists = tl.minimum(wanted, columns // 32 - 1).to(tl.uint32), wanted < columns // 32
        if FORMAT[1] == 1:
            weights = _float_weights(matrix, panel * PANEL + quad, rows, columns, part, FORMAT)
        else:
            block = block_of(matrix, tl.minimum(panel, (rows - 1) // PANEL), part, columns, FORMAT)
            weights = _weights(block, quad + tl.arange(0, 4)[None, :], part, codebook, FORMAT)
        weights = weights.reshape(WARPS, 8, 4, 4, 8, 4)  # warp, quad, part, row, word, byte
        weights = weights.permute(0, 3, 1, 4, 2, 5).reshape(WARPS, ROWS, 128)
        run = first_column(part, 0, FORMAT[3]) // RUN
        sums = tl.dot(weights, _values(tokens, run, exists, 0, TOKENS // 8, SLOTS, FORMAT[3]), sums)
    y = tl.sum(sums, 0).reshape(4, 8, TOKENS).permute(1, 0, 2).reshape(ROWS, TOKENS)
    return y * (unit[None, :] / (1.0 if FORMAT[0] == "F16" else _LIFT))


@triton.jit
def _values(
    tokens: tl.tuple,
    run: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
    GAP: tl.constexpr,
) -> tl.tensor:
    """Load [warp, 128 columns, token] for COUNT groups of eight tokens, in each token's unit."""
    WARPS: tl.constexpr = run.shape[0] // 32
    if COUNT > 1:
        a = _values(tokens, run, exists, FIRST, COUNT // 2, SLOTS, GAP)
        b = _values(tokens, run, exists, FIRST + COUNT // 2, COUNT // 2, SLOTS, GAP)
        values = tl.join(a, b).permute(0, 1, 3, 2).reshape(WARPS, 128, 8 * COUNT)
    else:
        halves, units, inverse = tokens[FIRST]
        halves += run * (RUN * SLOTS)
        units += run * SLOTS
        # A part beyond the row repeats the last one, times 0.
        factor = (tl.load(units, exists, 0) * inverse).to(tl.float16)
        early = _sixteen(halves, 8 * SLOTS) * factor
        factor = (tl.load(units + GAP // RUN * SLOTS, exists, 0) * inverse).to(tl.float16)
        values = _part(early, _sixteen(halves + GAP * SLOTS, 8 * SLOTS) * factor)
        values = values.reshape(WARPS, 8, 4, 8, 4).permute(0, 3, 2, 4, 1).reshape(WARPS, 128, 8)
    return values


@triton.jit
def _sixteen(at: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Load [thread, 16] from two places, each in one instruction."""
    at += tl.arange(0, 8)[None, :]
    return tl.join(tl.load(at), tl.load(at + STEP)).permute(0, 2, 1).reshape(at.shape[0], 16)


@triton.jit
def _part(early: tl.tensor, late: tl.tensor) -> tl.tensor:
    return tl.join(early, late).permute(0, 2, 1).reshape(early.shape[0], 32)


@triton.jit
def _weights(
    block: tl.tensor, lane: tl.tensor, part: tl.tensor, codebook: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Dequantize [thread, row, run, column]."""
    part %= FORMAT[1] // 32
    codes, scale, min = dequantize(block, lane, part, codebook, 0, FORMAT)
    early = _to_halves(codes, scale * _LIFT, min * _LIFT)
    codes, scale, min = dequantize(block, lane, part, codebook, 1, FORMAT)
    return tl.join(early, _to_halves(codes, scale * _LIFT, min * _LIFT)).permute(0, 1, 3, 2)


@triton.jit
def _to_halves(codes: tl.tensor, scale: tl.tensor, min: tl.tensor) -> tl.tensor:
    """Compute scale * code - min in float16, with a run's 16 codes along the third axis."""
    scale, min = scale.to(tl.float16)[:, :, None], (-min).to(tl.float16)[:, :, None]
    if INTERPRETED:
        each = (codes[:, :, :, None] >> 8 * tl.arange(0, 4) & 255).to(tl.float32)
        values = (each * scale[:, :, :, None] + min[:, :, :, None]).to(tl.float16)
    else:  # a byte below the byte 0x64 is the float16 1024 + byte
        a, b, c, d = tl.inline_asm_elementwise(
            """{
            .reg .b32 s, m, k, p, q;
            mov.b32 s, {$5, $5}; mov.b32 m, {$6, $6}; mov.b32 k, 0x64006400;
            prmt.b32 p, $4, k, 0x5150; prmt.b32 q, $4, k, 0x5352;
            sub.f16x2 p, p, k; sub.f16x2 q, q, k;
            fma.rn.f16x2 p, p, s, m; fma.rn.f16x2 q, q, s, m;
            mov.b32 {$0, $1}, p; mov.b32 {$2, $3}, q;
            }""",
            "=h,=h,=h,=h,r,h,h", [codes, scale, min], (tl.float16,) * 4, True, 1,
        )  # fmt: skip
        values = tl.join(tl.join(a, c), tl.join(b, d))
    return values.reshape(codes.shape[0], codes.shape[1], 16)


@triton.jit
def _float_weights(
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    part: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Load [thread, row, column] of a float matrix, from each thread's `row` on."""
    loaded = ()
    for i in tl.static_range(4):
        at = (tl.minimum(row + i, rows - 1).to(tl.int64) * (columns // 32) + part) * 32
        loaded += (_part(_float_run(matrix, at, FORMAT), _float_run(matrix, at + 16, FORMAT)),)  # type: ignore[assignment]
    both = tl.join(tl.join(loaded[0], loaded[2]), tl.join(loaded[1], loaded[3]))  # type: ignore[misc]
    return both.reshape(row.shape[0], 32, 4).permute(0, 2, 1)


@triton.jit
def _float_run(matrix: tl.tensor, at: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT[0] == "F16":
        run = _sixteen(matrix.to(tl.pointer_type(tl.float16)) + at, 8)
    elif FORMAT[0] == "BF16":
        high = _sixteen(matrix.to(tl.pointer_type(tl.uint16)) + at, 8).to(tl.uint32)
        run = (high << 16).to(tl.float32, bitcast=True) * _LIFT
    elif FORMAT[0] == "F32":
        words = matrix.to(tl.pointer_type(tl.float32)) + at + tl.arange(0, 4)[None, :]
        a, b, c, d = tl.load(words), tl.load(words + 4), tl.load(words + 8), tl.load(words + 12)
        run = tl.join(tl.join(a, c), tl.join(b, d)).reshape(at.shape[0], 4, 4).permute(0, 2, 1)
        run = run.reshape(at.shape[0], 16) * _LIFT
    else:
        pairs = matrix.to(tl.pointer_type(tl.uint16)) + at // 2 + tl.arange(0, 8)[None, :]
        pair = tl.load(pairs).to(tl.uint32)
        run = tl.join(e4m3(pair & 255), e4m3(pair >> 8)).reshape(at.shape[0], 16) * _LIFT
    return run.to(tl.float16)
