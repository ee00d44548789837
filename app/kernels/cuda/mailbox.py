"""The GPU's side of a mailbox in pinned memory, through which the CPU computes its cache misses.

`post` writes the misses and raises a flag. `collect` waits for the answer and adds it. Neither
needs the host, so both are captured with the rest of a step. mailbox.c is the CPU's side.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from ..reference.operands import TorchBatch
from .common import INTERPRETED, unspecialized_kernel
from .launch import launch

STATE_WORDS = 4
_ARRIVALS, _SEQUENCE, _PENDING, _GAVE_UP = map(tl.constexpr, range(STATE_WORDS))
_TOKEN_BITS = tl.constexpr(20)  # as in interface.h
_TOKENS, _COLUMNS, _RANKS = tl.constexpr(32), tl.constexpr(128), tl.constexpr(16)

_WAIT_SECONDS = 3  # of one launch. On a GPU that drives a display, a watchdog may end a longer one

nanoseconds = time.monotonic_ns if INTERPRETED else globaltimer


class Mailbox(NamedTuple):
    """One GPU's mailbox. Each flag is an allocation of its own, and so has its own cache line."""

    # In pinned memory:
    request: Tensor
    answer: Tensor
    x: Tensor
    routing: Tensor
    out: Tensor
    failure: Tensor  # the latest request that timed out, or minus the latest that the pool failed
    # On the GPU. A graph replays fixed arguments, so the sequence number must live there:
    state: Tensor
    has_misses: Tensor  # [token]


def post(
    box: Mailbox, batch: TorchBatch, layer: int, x: Tensor, routing: Tensor, addresses: Tensor
) -> None:
    """Ask the CPU for each assignment whose expert has no address. With none, ask nothing."""
    (tokens, width), used = x.shape, routing.shape[1] // 2
    may_pad = int(tokens == len(batch.tokens))  # rows for logits alone do not match `chunks`
    launch(
        _post, _grid(x), box.request, box.x, box.routing, box.state, box.has_misses, x, x.stride(0),
        routing, routing.stride(0), addresses, len(addresses), batch.chunks, batch.slots, may_pad,
        layer, tokens, width, used,
    )  # fmt: skip


def collect(box: Mailbox, total: Tensor, deadline: float) -> None:
    """Add the answer to the latest post to `total`.

    After `deadline` seconds it adds nothing, sets `failure` and goes on. Later posts ask nothing,
    until `resume`.
    """
    waits = math.ceil(deadline / _WAIT_SECONDS)
    for left in reversed(range(waits)):
        given = box.answer, box.failure, box.state, math.ceil(1000 * deadline / waits), left
        launch(_wait, (1,), *given, num_warps=1)
    launch(_add, _grid(total), total, box.out, box.state, box.has_misses, *total.shape)


def resume(box: Mailbox) -> None:
    box.state[_GAVE_UP.value :].zero_()


def _grid(rows: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(rows), _TOKENS.value), triton.cdiv(rows.shape[1], _COLUMNS.value)


@triton.jit
def _release(flag: tl.tensor, value: tl.tensor) -> None:
    """Store a flag that the host sees only after the earlier writes. PCIe may have no atomics."""
    if INTERPRETED:
        tl.store(flag, value)
    else:
        assembly: tl.constexpr = """{
            .reg .pred is_first;
            mov.u32 $0, %tid.x;
            setp.eq.u32 is_first, $0, 0;
            @is_first st.release.sys.global.b64 [$1], $2;
        }"""
        tl.inline_asm_elementwise(assembly, "=r,l,l", [flag, value], tl.int32, False, 1)


@triton.jit
def _acquire(flag: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        value = tl.load(flag)
    else:
        assembly: tl.constexpr = "ld.acquire.sys.global.b64 $0, [$1];"
        value = tl.inline_asm_elementwise(assembly, "=l,l", [flag], tl.int64, False, 1)
    return value


@unspecialized_kernel
def _post(
    request: tl.tensor,
    sent_x: tl.tensor,
    sent_routing: tl.tensor,
    state: tl.tensor,
    has_misses: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    routing: tl.tensor,
    stride: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    chunks: tl.tensor,
    slots: tl.tensor,
    may_pad: tl.tensor,
    layer: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    used: tl.tensor,
) -> None:
    token = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    exists, is_first = token < tokens, tl.program_id(1) == 0
    chunk = tl.load(chunks + token, exists, 0)
    is_real = exists & ((tl.load(slots + chunk) >= 0) | (may_pad == 0))
    misses = tl.zeros((_TOKENS, 1), tl.int32)
    for start in range(0, used, _RANKS):
        rank = start + tl.arange(0, _RANKS)[None, :]
        is_rank, at = exists & (rank < used), token * stride + rank
        expert = tl.load(routing + at, is_rank, 0.0).to(tl.int32)
        is_miss = tl.load(addresses + expert, is_rank & is_real, 1) == 0
        misses += tl.sum(is_miss.to(tl.int32), 1)[:, None]
        if is_first:
            sent = sent_routing + token * 2 * used + rank
            tl.store(sent, tl.where(is_miss, expert, count).to(tl.float32), is_rank)
            tl.store(sent + used, tl.load(routing + at + used, is_rank), is_rank)
    if is_first:
        tl.store(has_misses + token, misses, exists)
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    is_sent = (misses > 0) & (column < width)
    values = tl.load(x + token * x_stride + column, is_sent)
    tl.store(sent_x + token * width + column, values, is_sent)

    # The last program to arrive raises the flag. The high half counts the programs with misses.
    own = 1 + ((tl.max(misses) > 0).to(tl.int64) << 32)
    tl.debug_barrier()
    arrivals = tl.atomic_add(state + _ARRIVALS, own, sem="acq_rel", scope="sys") + own
    if arrivals & 0xFFFFFFFF == tl.num_programs(0) * tl.num_programs(1):
        sequence = (tl.load(state + _SEQUENCE) + 1) & 0x3FFFFFFF
        word = sequence << 32 | layer << _TOKEN_BITS | tokens
        is_asked = (arrivals >> 32 > 0) & (tl.load(state + _GAVE_UP) == 0)
        tl.debug_barrier()  # every warp has read the sequence number
        tl.store(state + _ARRIVALS, 0)
        tl.store(state + _SEQUENCE, sequence)
        tl.store(state + _PENDING, tl.where(is_asked, word, 0))
        if is_asked:
            _release(request, word)


@unspecialized_kernel
def _wait(
    answer: tl.tensor,
    failure: tl.tensor,
    state: tl.tensor,
    milliseconds: tl.tensor,
    later_waits: tl.tensor,
) -> None:
    pending = tl.load(state + _PENDING)
    if pending != 0:
        deadline = milliseconds.to(tl.int64) * 1_000_000 + nanoseconds()
        found, has_time = _acquire(answer), deadline > 0
        while (tl.abs(found) != pending) & has_time:
            has_time = deadline > nanoseconds()  # first, since this kernel may be preempted
            found = _acquire(answer)
        if (found != pending) & (later_waits == 0):
            tl.store(state + _PENDING, 0)
            tl.store(state + _GAVE_UP, 1)
            _release(failure, tl.where(found == -pending, found, pending))


@unspecialized_kernel
def _add(
    total: tl.tensor,
    sums: tl.tensor,
    state: tl.tensor,
    has_misses: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
) -> None:
    if tl.load(state + _PENDING) != 0:
        token = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
        column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
        is_added = (tl.load(has_misses + token, token < tokens, 0) > 0) & (column < width)
        at = token * width + column
        theirs = tl.load(sums + at, is_added, volatile=True)
        tl.store(total + at, tl.load(total + at, is_added) + theirs, is_added)
