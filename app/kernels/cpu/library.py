"""The compiled kernels: whether they are here, and which operations they cover."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cffi

from ...core.tensor_types import CODEBOOK_TYPES
from ..dequantize import codebook
from ..values import Op

INSTRUCTION_SETS = ("avx512vbmi", "avx512", "avx2", "neon", "portable")  # best first
MISSING = (
    "The C kernels were not built, so every operation runs in plain torch, many times slower. "
    "Install a C compiler and Python's headers, then install layershift again."
)
_WIDEST_VECTOR = 8  # floats; the kernels for AVX-512 take any width
_MOST_QUERY_VALUES = 1 << 17  # the indexer keeps a token's on the stack


@dataclass(frozen=True)
class Library:
    ffi: Any
    c: Any
    instructions: str

    def kernel(self, name: str) -> Any:
        return self.c.find_kernel(self.instructions.encode(), name.encode())

    def type_number(self, name: str) -> int:
        return int(getattr(self.c, name))

    def covers(self, op: Op) -> bool:
        """Whether a tuned kernel runs this operation."""
        return not op.function and bool(self.kernel(op.name)) and self._takes_shapes(op)

    def _takes_shapes(self, op: Op) -> bool:
        given, c = op.arguments, self.c
        match op.name:
            case "store" | "attention":
                return bool(
                    given["size"] % _WIDEST_VECTOR == 0 and given["size"] <= c.MAX_HEAD_SIZE
                )
            case "delta_rule":
                size = op.width // given["beta"].width
                return bool(size % _WIDEST_VECTOR == 0 and given["key_size"] <= c.MAX_HEAD_SIZE)
            case "select" | "sparse_attention":
                keys = given.get("history") or given["recent"]
                fits_stack = given["q"].width <= _MOST_QUERY_VALUES
                return bool(keys.op.arguments["x"].width <= c.MAX_HEAD_SIZE and fits_stack)
            case "expand":
                return bool(op.width <= c.MAX_STREAMS * given["x"].width)
            case "convolve":
                return bool(given["weight"].size <= c.MAX_TAPS * op.width)
            case "matmul":
                return bool(len(given["weights"]) <= c.MAX_JOINED)
            case "route":
                return bool(given["logits"].width <= c.MAX_EXPERTS)
            case "experts":
                return bool(given["stack"].count <= c.MAX_EXPERTS)
        return True


def pointer(library: Library, to: str, array: Any) -> Any:
    """It does not keep the array alive."""
    return library.ffi.cast(f"{to} *", array.ctypes.data)


@cache
def load(instructions: str | None = None) -> Library | None:
    """The best kernels that this processor runs, or those named; None if there are none."""
    if not (opened := _open()):
        return None
    ffi, c = opened
    candidates = (
        Library(ffi, c, name) for name in INSTRUCTION_SETS if instructions in (None, name)
    )
    return next((library for library in candidates if library.kernel("matmul")), None)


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
