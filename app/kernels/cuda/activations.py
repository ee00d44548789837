"""The input of a few-token product, which the kernel that computes it writes as its epilogue.

A cast to float16 needs each token's largest value, and an RMS norm its sum of squares, but a
program sees only some columns. So it records both for each *run* of 16 columns, and the product
combines them. That saves the launches of the norm and of the cast.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.operands import TorchBatch
from .common import dependent_kernel, fp16_unit, wait_for_inputs
from .launch import launch

MAX_TOKENS = 32
RUN = tl.constexpr(16)
_BLOCK = 256

# An RMS norm's weight and epsilon. Without an epsilon, there is no norm.
Norm = tuple[Tensor | None, float | None]
NO_NORM: Norm = None, None


class Activations(NamedTuple):
    """Some tokens' values, times the norm's weight but not yet divided by their RMS."""

    floats: Tensor  # [token, column]
    halves: Tensor  # [column // 8, slot, column % 8], each divided by its run's unit
    units: Tensor  # [run, slot]: powers of two
    squares: Tensor | None  # [run, slot]: sums, from before the weight
    weight: Tensor | None
    eps: float

    @classmethod
    def empty(cls, like: Tensor, tokens: int, width: int, norm: Norm, slots: int) -> Activations:
        """Allocate for `slots` tokens. Kernels are compiled for that number, not for `tokens`."""
        (weight, eps), runs = norm, triton.cdiv(width, RUN.value)
        halves = like.new_empty(2 * runs, slots, 8, dtype=torch.float16)
        units, squares = like.new_empty(runs, slots), None
        if eps is not None:
            squares = like.new_empty(runs, slots)
        return cls(like.new_empty(tokens, width), halves, units, squares, weight, float(eps or 0))

    def decoded(self) -> tuple[Tensor, Tensor]:
        """The normalized input as the float32 and the float16 products see it."""
        tokens, width = self.floats.shape
        units = self.units[:, :tokens].repeat_interleave(2, 0)[..., None]
        halves = (self.halves[:, :tokens] * units).transpose(0, 1).flatten(1)[:, :width]
        if self.squares is None:
            return self.floats, halves
        factor = torch.rsqrt(self.squares[:, :tokens].sum(0) / width + self.eps)[:, None]
        return self.floats * factor, halves * factor


# What a kernel returns: its result, and that as activations too if it was given a `prepare`.
Result = Tensor | tuple[Tensor, Activations]


def target_for(out: Tensor, prepare: Norm | None) -> Activations | None:
    """Allocate the activations that a kernel is to write beside `out`, if any are wanted.

    Kernels get a flag for that too, since Triton 3.6 cannot compare such a tuple with None.
    """
    return prepare and Activations.empty(out, len(out), out.shape[1], prepare, MAX_TOKENS)


def result_of(out: Tensor, target: Activations | None) -> Result:
    return (out, target) if target else out


def prepare(batch: TorchBatch | None, x: Tensor, norm: Norm = NO_NORM) -> Activations:
    """Make activations in a launch of their own, where the kernel before cannot."""
    tokens, width = x.shape
    target = Activations.empty(x, tokens, width, norm, MAX_TOKENS)
    grid = tokens, triton.cdiv(width, _BLOCK)
    launch(_prepare, grid, target, x, x.stride(0), width, MAX_TOKENS, _BLOCK, num_warps=2)
    return target


@triton.jit
def write(
    target: tl.tuple,
    y: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    token: tl.tensor,
    exists: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Write y, which is [column, token], to the columns from `first` up to `stop`."""
    COLUMNS: tl.constexpr = y.shape[0]
    RUNS: tl.constexpr = COLUMNS // RUN
    TOKENS: tl.constexpr = y.shape[1]
    column, run = first + tl.arange(0, COLUMNS)[:, None], first // RUN + tl.arange(0, RUNS)[:, None]
    token, exists = token[None, :], exists[None, :]
    y, is_run = tl.where(column < stop, y, 0.0), (run * RUN < stop) & exists
    if target.squares is not None:
        squares = tl.sum((y * y).reshape(RUNS, RUN, TOKENS), 1)
        tl.store(target.squares + run * SLOTS + token, squares, is_run)
    if target.weight is not None:
        y *= tl.load(target.weight + column, column < stop, 0)
    tl.store(target.floats + token * width + column, y, (column < stop) & exists)
    runs = y.reshape(RUNS, RUN, TOKENS)
    unit = fp16_unit(tl.max(tl.abs(runs), 1))
    tl.store(target.units + run * SLOTS + token, unit, is_run)
    halves = (runs / unit[:, None, :]).reshape(COLUMNS, TOKENS).to(tl.float16)
    at = (column // 8 * SLOTS + token) * 8 + column % 8
    tl.store(target.halves + at, halves, (column < stop) & exists)


@triton.jit
def write_row(
    target: tl.tuple,
    y: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    token: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Like `write`, for some columns of one token."""
    one = token + tl.arange(0, 1)
    write(target, y[:, None], first, stop, width, one, one == token, SLOTS)


@triton.jit
def totals(
    x: tl.tuple, columns: tl.tensor, slot: tl.tensor, SLOTS: tl.constexpr, WARPS: tl.constexpr
) -> tl.tuple:
    """Combine the runs: each slot's largest unit, and the factor that completes its norm."""
    TOKENS: tl.constexpr = slot.shape[0]
    RUNS: tl.constexpr = 512 * WARPS // TOKENS
    largest, squares = tl.zeros((RUNS, TOKENS), tl.float32), tl.zeros((RUNS, TOKENS), tl.float32)
    for start in range(0, (columns + RUN - 1) // RUN, RUNS):
        run = start + tl.arange(0, RUNS)[:, None]
        at, exists = run * SLOTS + slot[None, :], run * RUN < columns
        largest = tl.maximum(largest, tl.load(x.units + at, exists, 0))
        if x.squares is not None:
            squares += tl.load(x.squares + at, exists, 0)
    factor = tl.full((TOKENS,), 1.0, tl.float32)
    if x.squares is not None:
        factor = tl.rsqrt(tl.sum(squares, 0) / columns + x.eps)
    return tl.max(largest, 0), factor


@dependent_kernel
def _prepare(
    target: tl.tuple,
    x: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, first = tl.program_id(0), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    y = tl.load(x + token * stride + column, column < width, 0)
    write_row(target, y, first, width, width, token, SLOTS)
