"""An editable copy of a model file, which a test changes and writes out again."""

from dataclasses import dataclass, field

import gguf
import numpy as np

from layershift.core.weights import TENSOR_TYPES
from layershift.kernels.dequantize import dequantize, read_bytes
from layershift.model_io.gguf_reader import GGUFFile
from tests.models.fixtures import Fixture

_SIGNED = "token_type", "dimension_sections"  # llama.cpp insists


def _kind(values):
    """The type that llama.cpp's converter would write, or a wider one if that cannot hold them."""
    kinds, first = gguf.GGUFValueType, values[0]
    if type(first) is int:
        return kinds.UINT32 if 0 <= min(values) <= max(values) < 2**32 else kinds.INT64
    if type(first) is float:
        return kinds.FLOAT32 if first == 0 or 1e-30 < abs(first) < 1e30 else kinds.FLOAT64
    return kinds.BOOL if type(first) is bool else kinds.STRING


@dataclass
class ModelCopy:
    architecture: str
    keys: dict  # those under the architecture's prefix, without it
    other_keys: dict
    tensors: dict  # as float32
    packed: dict = field(default_factory=dict)  # (type, bytes) to write in place of some of them

    @classmethod
    def of(cls, model):
        """From a fixture's name, or a path."""
        with GGUFFile.open(Fixture(model).path if isinstance(model, str) else model) as file:
            tensors = {
                name: dequantize(read_bytes(file, weight), weight.type).reshape(weight.shape)
                for name, weight in file.weights.items()
            }
        prefix = f"{file.architecture}."
        keys = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
        others = {k: v for k, v in file.metadata.items() if k.startswith("tokenizer.")}
        return cls(file.architecture, keys, others, tensors)

    def fuse(self, names, fused, axis=0):
        """Join these tensors, in each layer that has them all."""
        count = len(self.tensors)
        for layer in range(self.keys["block_count"]):
            for suffix in ("weight", "bias"):
                parts = [f"blk.{layer}.{name}.{suffix}" for name in names]
                if all(part in self.tensors for part in parts):
                    joined = np.concatenate([self.tensors.pop(part) for part in parts], axis)
                    self.tensors[f"blk.{layer}.{fused}.{suffix}"] = joined
        assert len(self.tensors) < count

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        for key, value in (own | self.other_keys).items():
            if isinstance(value, list):
                kind = gguf.GGUFValueType.INT32 if key.endswith(_SIGNED) else _kind(value)
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, kind)
            else:
                writer.add_key_value(key, value, _kind([value]))
        for name, values in self.tensors.items():
            if name in self.packed:
                kind, data = self.packed[name]
                writer.add_tensor(name, data.view(np.int8), values.shape, TENSOR_TYPES[kind].number)
            else:
                writer.add_tensor(name, np.ascontiguousarray(values))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
