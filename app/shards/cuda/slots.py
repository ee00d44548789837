"""The places of a card's expert cache. Several streams use each, so each has its own events."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from ...kernels.cuda.repack import repack
from ...kernels.cuda.weights import expert_room
from ...kernels.parameters import Stack
from . import driver, memory


@dataclass(eq=False)
class Slot:
    data: Tensor
    last_use: driver.Event  # it may be written once this has passed
    is_fresh: bool = False  # that use is a write, for which the compute stream has yet to wait


def allocate(stream: driver.Stream, stack: Stack, count: int) -> list[Slot]:
    if not count:
        return []
    with stream.current():
        rows = memory.allocate(stream, count, expert_room(stack))
        zeroed = stream.mark()
        return [Slot(row, zeroed) for row in rows.unbind()]


def fill(uploader: memory.Uploader, stack: Stack, parts: Sequence[tuple[Slot, memoryview]]) -> None:
    """Enqueues it. Each expert crosses the bus before its slot is needed."""
    stream = uploader.stream
    with stream.current():
        for slot, data in parts:
            plain = uploader.upload_bytes(data)
            stream.wait(slot.last_use)
            try:
                repack(stack, plain, slot.data)
            finally:
                slot.last_use, slot.is_fresh = stream.mark(), True


@contextmanager
def reading(compute: driver.Stream, slots: Collection[Slot]) -> Iterator[None]:
    """Around enqueuing kernels that read these."""
    for slot in slots:
        if slot.is_fresh:
            compute.wait(slot.last_use)
    try:
        yield
    finally:
        read = compute.mark()
        for slot in slots:
            slot.last_use, slot.is_fresh = read, False
