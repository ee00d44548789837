"""The compiled kernels: whether they are here, and which operations they cover."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cffi

from ..parameters import Matrix, Stack, weights_of
from ..values import Op

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # best first
MISSING = (
    "The C kernels were not built, so every operation runs in plain torch, many times slower. "
    "Install a C compiler and Python's headers, then install layershift again."
)
_WIDEST_VECTOR = 8  # floats; AVX-512 does only products, which take any width


@dataclass(frozen=True)
class Library:
    ffi: Any
    c: Any
    instructions: str

    def kernel(self, name: str) -> Any:
        return self.c.find_kernel(self.instructions.encode(), name.encode())

    def type_number(self, name: str) -> int | None:
        return self.ffi.typeof("enum type").relements.get(name)  # type: ignore[no-any-return]

    def gaps(self, op: Op) -> list[str]:
        """What keeps an operation from a tuned kernel: its name, or its tensor types."""
        if op.function or not self.kernel(op.name) or not self._takes_shapes(op):
            return [op.name]
        matrices = (leaf for leaf in op.leaves if isinstance(leaf, Matrix | Stack))
        types = {weight.type for matrix in matrices for weight in weights_of(matrix)}
        return sorted(name for name in types if self.type_number(name) is None)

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
    module = importlib.util.find_spec(f"{__package__}._native")
    if module is None or module.origin is None:
        return None
    ffi = cffi.FFI()
    ffi.cdef((Path(__file__).parent / "native" / "interface.h").read_text())
    c = ffi.dlopen(module.origin)
    candidates = (
        Library(ffi, c, name) for name in INSTRUCTION_SETS if instructions in (None, name)
    )
    return next((library for library in candidates if library.kernel("matmul")), None)
