"""Memory straight from the system: zeroed, resident only once touched, returned when dropped."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from ..dequantize import Bytes

_HUGE_PAGE = 2 << 20


def allocate(nbytes: int, huge: bool = False) -> Bytes:
    """Huge pages spare the address lookups that otherwise slow a stream of weights."""
    huge = huge and nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        mapped = mmap.mmap(-1, max(1, nbytes) + 2 * _HUGE_PAGE * huge, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {nbytes:,} bytes") from error
    memory = np.frombuffer(mapped, np.uint8)
    if not huge:
        return memory[:nbytes]
    start, padding = -memory.ctypes.data % _HUGE_PAGE, -nbytes % _HUGE_PAGE
    length = nbytes + padding if padding < nbytes // 8 else nbytes + padding - _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without them
        mapped.madvise(mmap.MADV_HUGEPAGE, start, length)
    return memory[start : start + nbytes]
