"""Weights as the file has them, turned into float32 by `gguf`."""

from __future__ import annotations

import gguf
import numpy as np
from numpy.typing import NDArray

from ..core.weights import Weight, WeightReader
from .parameters import Vector

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_PLAIN = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


def dequantize(rows: Bytes, type: str) -> Floats:
    """[rows, bytes] to [rows, columns]."""
    if type in _PLAIN:
        return rows.view(_PLAIN[type]).astype(np.float32, copy=False)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[type])


def read_bytes(reader: WeightReader, weight: Weight) -> Bytes:
    rows = np.empty((weight.rows, weight.row_bytes), np.uint8)
    reader.read_into(weight, rows.reshape(-1).data)
    return rows


def read_vector(reader: WeightReader, vector: Vector) -> Floats:
    if isinstance(vector.source, tuple):
        return np.array(vector.source, np.float32)
    return dequantize(read_bytes(reader, vector.source), vector.source.type).reshape(-1)
