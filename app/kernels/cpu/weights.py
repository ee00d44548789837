"""Loading parameters into host memory, packed for the kernels where there are kernels."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.weights import Weight, WeightReader
from ..batch import Ints
from ..dequantize import Bytes, Floats, dequantize, read_bytes, read_vector
from ..graph import Bundle
from ..parameters import Matrix, Parameter, Stack
from .library import Library
from .memory import allocate

_PANEL = 16
_PIECE_BYTES = 512 << 10  # read and packed at a time, so that it is still in cache


@dataclass(frozen=True)
class HostMatrix:
    weight: Weight
    data: Bytes
    library: Library | None  # the one that packed it; without one, it lies as in the file

    def struct(self) -> dict[str, Any]:
        assert self.library
        return {
            "data": self.library.ffi.from_buffer(self.data),
            "type": self.library.type_number(self.weight.type),
            "rows": self.weight.rows,
            "columns": self.weight.columns,
        }

    def look_up(self, rows: Ints) -> Floats:
        if not self.library:
            in_file = self.data[: self.weight.nbytes].reshape(self.weight.rows, -1)
            return dequantize(in_file[rows], self.weight.type)
        ffi, out = self.library.ffi, np.empty((len(rows), self.weight.columns), np.float32)
        numbers = ffi.from_buffer("int32_t[]", np.ascontiguousarray(rows, np.int32))
        matrix = ffi.new("struct matrix *", self.struct())
        self.library.c.unpack(matrix, numbers, len(rows), ffi.from_buffer("float[]", out))
        return out


@dataclass(frozen=True)
class HostStack:
    experts: list[tuple[HostMatrix, ...]]  # gate, up and down, one after another in memory
    addresses: NDArray[np.uintp]  # of each


Loaded = HostMatrix | HostStack | Floats


def load_bundle(
    bundle: Bundle, reader: WeightReader, library: Library | None
) -> dict[Parameter, Loaded]:
    """Blocks, mostly without the GIL. The memory goes back when the last result is dropped."""
    sizes = [-(-_padded_bytes(parameter) // 64) * 64 for parameter in bundle]
    memory = allocate(sum(sizes), huge=True)
    return {
        parameter: _load(parameter, memory[end - size : end], reader, library)
        for parameter, size, end in zip(bundle, sizes, accumulate(sizes), strict=True)
    }


def _panel_bytes(weight: Weight) -> int:
    return -(-weight.rows // _PANEL) * _PANEL * weight.row_bytes


def _padded_bytes(parameter: Parameter) -> int:
    if isinstance(parameter, Stack):
        return parameter.count * sum(map(_panel_bytes, parameter.expert(0)))
    return _panel_bytes(parameter.weight) if isinstance(parameter, Matrix) else parameter.nbytes


def _load(
    parameter: Parameter, memory: Bytes, reader: WeightReader, library: Library | None
) -> Loaded:
    if isinstance(parameter, Matrix):
        return _load_matrix(parameter.weight, memory, reader, library)
    if isinstance(parameter, Stack):
        experts = []
        for index in range(parameter.count):
            matrices = []
            for weight in parameter.expert(index):
                matrices.append(_load_matrix(weight, memory, reader, library))
                memory = memory[_panel_bytes(weight) :]
            experts.append(tuple(matrices))
        return HostStack(
            experts, np.array([gate.data.ctypes.data for gate, *_ in experts], np.uintp)
        )
    floats = memory[: parameter.nbytes].view(np.float32)
    floats[:] = read_vector(reader, parameter)
    return floats


def _load_matrix(
    weight: Weight, memory: Bytes, reader: WeightReader, library: Library | None
) -> HostMatrix:
    memory = memory[: _panel_bytes(weight)]
    if not library or (type_number := library.type_number(weight.type)) is None:
        reader.read_into(weight, memory[: weight.nbytes].data)
        return HostMatrix(weight, memory, None)
    step = max(1, _PIECE_BYTES // weight.row_bytes // _PANEL) * _PANEL
    for start in range(0, weight.rows, step):
        piece = weight.cut(start, min(step, weight.rows - start))
        source = library.ffi.from_buffer(read_bytes(reader, piece))
        panels = library.ffi.from_buffer(memory[start * weight.row_bytes :])
        library.c.pack(type_number, source, piece.rows, piece.columns, panels)
    return HostMatrix(weight, memory, library)
