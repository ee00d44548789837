"""Random weights of any tensor type, in memory."""

from functools import cache

import gguf
import numpy as np

from layershift.core.weights import Weight
from layershift.kernels.dequantize import dequantize

FLOAT_TYPES = ["F32", "F16", "BF16"]
TUNED_TYPES = [
    *FLOAT_TYPES,
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
]


def block_columns(kind):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


@cache
def random_blocks(kind):
    """Random bytes that decode to values of a sane size, so that every bit of a block varies."""
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (8192, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(dequantize(blocks, kind)).max(axis=1)
    return blocks[(largest > 0.01) & (largest < 1)]


class RandomWeights:
    """Makes weights, and reads them as a model file would."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self._data = bytearray()

    def add(self, kind, shape, array):
        weight = Weight(f"w{len(self._data)}", kind, shape, array.nbytes, offset=len(self._data))
        self._data += array.tobytes()
        return weight

    def floats(self, *shape, mean=0.0, spread=1.0):
        return self.add("F32", shape, self.random.normal(mean, spread, shape).astype(np.float32))

    def of_type(self, kind, *shape):
        blocks = random_blocks(kind)
        chosen = self.random.integers(len(blocks), size=np.prod(shape) // block_columns(kind))
        return self.add(kind, shape, blocks[chosen])

    def read_into(self, weight, out):
        out[: weight.nbytes] = self._data[weight.offset : weight.offset + weight.nbytes]
