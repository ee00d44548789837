"""Loads the compiled C kernels through cffi, and allocates host memory for them."""

from __future__ import annotations

import contextlib
import importlib.util
import mmap
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import cffi
import numpy as np

from ...core.weights import CODEBOOK_TYPES
from ..dequantize import Bytes, codebook

INSTRUCTION_SETS = ("avx512vbmi", "avx512", "avx2", "neon", "portable")  # best first
MISSING = (
    "The C kernels were not built, so every operation runs in plain torch, many times slower. "
    "Install a C compiler and Python's headers, then install layershift again."
)
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Library:
    """The C library, and the instruction set whose kernels to use."""

    ffi: Any
    c: Any
    instructions: str

    def kernel(self, name: str) -> Any:
        return self.c.find_kernel(self.instructions.encode(), name.encode())

    def type_number(self, name: str) -> int:
        return int(getattr(self.c, name))


@cache
def load(instructions: str | None = None) -> Library | None:
    """Load the best kernels that this processor runs, or those named. None if there are none."""
    if not (opened := _open()):
        return None
    ffi, c = opened
    candidates = (
        Library(ffi, c, name) for name in INSTRUCTION_SETS if instructions in (None, name)
    )
    return next((library for library in candidates if library.kernel("matmul")), None)


def pointer(library: Library, to: str, array: Any) -> Any:
    """A C pointer to the array's data. It does not keep the array alive."""
    return library.ffi.cast(f"{to} *", array.ctypes.data)


def allocate(nbytes: int, huge: bool = False) -> Bytes:
    """Map zeroed memory, which is resident only once touched and is unmapped when dropped.

    `huge` asks for huge pages, which avoid the TLB misses that slow a stream of weights.
    """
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
    with contextlib.suppress(OSError):  # the system may lack huge pages
        mapped.madvise(mmap.MADV_HUGEPAGE, start, length)
    return memory[start : start + nbytes]


def reallocate(memory: Bytes, nbytes: int, kept: int) -> Bytes:
    """Resize memory from `allocate`. Its first `kept` bytes stay, and the system gets the rest.

    On Linux it stays in place, so nothing is copied, unless it outgrows its mapping.
    """
    if sys.platform != "linux":
        resized = allocate(nbytes)
        resized[:kept] = memory.reshape(-1)[:kept]
        return resized
    whole = cast(Bytes, memory.base)
    start = memory.ctypes.data - whole.ctypes.data
    resized, unused = whole[start : start + nbytes], start + kept + -(start + kept) % mmap.PAGESIZE
    if len(resized) < nbytes:
        resized, unused = allocate(nbytes), 0
        resized[:kept] = whole[start : start + kept]
    if unused < len(whole):  # at once, since runners may keep the old mapping for a while
        cast(Any, whole.base).obj.madvise(mmap.MADV_DONTNEED, unused, len(whole) - unused)
    return resized


@cache
def _open() -> tuple[Any, Any] | None:
    module = importlib.util.find_spec(f"{__package__}._native")
    if module is None or module.origin is None:
        return None
    ffi: Any = cffi.FFI()
    ffi.cdef((Path(__file__).parent / "native" / "interface.h").read_text())
    c = ffi.dlopen(module.origin)
    for name in CODEBOOK_TYPES:
        c.set_codebook(getattr(c, name), ffi.from_buffer("int8_t[]", codebook(name)))
    return ffi, c
