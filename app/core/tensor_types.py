"""The tensor types of a GGUF file, and the size of their blocks."""

from __future__ import annotations

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES


class TensorType(NamedTuple):
    name: str
    number: int  # in a file's header
    columns: int  # of a block
    nbytes: int

    def bytes_of(self, weights: int) -> int:
        return weights // self.columns * self.nbytes


FLOAT_TYPES = ("F32", "F16", "BF16", "F8_E4M3")
# A block of these holds indices into a codebook.
CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
# Every back end has kernels for matrices of all these.
MATRIX_TYPES = (
    *FLOAT_TYPES,
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0"),
    *CODEBOOK_TYPES,
)
_VECTOR_TYPES = ("F64", "I8", "I16", "I32", "I64")

_KNOWN = [
    *(TensorType(kind.name, kind.value, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()),
    # llama.cpp has these, and `gguf` 0.19 does not.
    TensorType("Q2_0", 42, 64, 18),
    TensorType("F8_E4M3", 43, 1, 1),
]
TENSOR_TYPES = {kind.name: kind for kind in _KNOWN if kind.name in MATRIX_TYPES + _VECTOR_TYPES}
