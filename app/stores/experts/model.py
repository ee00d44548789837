"""What a store is told about the model whose experts it supplies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import ExpertStoreError, ModelError
from ...core.experts import ExpertKey
from ...core.weights import Weight, cut_expert
from ...files.fingerprint import content_hash
from ...files.gguf_file import GGUFFile


class ByteRange(NamedTuple):
    part: int  # an index into `ExpertModel.paths`
    offset: int
    nbytes: int


@dataclass(frozen=True)
class ExpertModel:
    file: GGUFFile
    # The whole gate, up and down tensors, of each layer that uses the store.
    tensors: Mapping[int, tuple[Weight, Weight, Weight]]
    _ranges: dict[ExpertKey, tuple[ByteRange, ...]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def architecture(self) -> str:
        return self.file.architecture

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The GGUF's own keys, such as "granitemoe.expert_used_count"."""
        return self.file.metadata

    @property
    def paths(self) -> list[Path]:
        """The local file, or the parts of a split one."""
        return [part.path for part in self.file.parts]

    def fingerprint(self) -> str:
        """Tells this model from any other, whatever its name. It hashes a new file whole."""
        return content_hash(self.file)

    def keys(self) -> list[ExpertKey]:
        """All that a store may be asked for."""
        return [
            ExpertKey(layer, expert)
            for layer, (_, _, down) in self.tensors.items()
            for expert in range(down.shape[0])
        ]

    def nbytes(self, key: ExpertKey) -> int:
        return sum(span.nbytes for span in self.ranges(key))

    def ranges(self, key: ExpertKey) -> tuple[ByteRange, ...]:
        """Where its gate, up and down matrices lie."""
        if key not in self._ranges:  # cutting them anew would be a fifth of a miss
            layer, expert = key
            if layer not in self.tensors or not 0 <= expert < self.tensors[layer][2].shape[0]:
                raise ExpertStoreError(f"The store has no expert {expert} of layer {layer}.")
            matrices = cut_expert(*self.tensors[layer], expert)
            self._ranges[key] = tuple(ByteRange(w.part, w.offset, w.nbytes) for w in matrices)
        return self._ranges[key]

    def read(self, key: ExpertKey) -> memoryview:
        """From the local file. Safe from any thread."""
        out = memoryview(bytearray(self.nbytes(key)))
        self.read_into(key, out)
        return out

    def read_into(self, key: ExpertKey, out: memoryview) -> None:
        try:
            for part, offset, nbytes in self.ranges(key):
                self.file.parts[part].read_into(offset, out[:nbytes])
                out = out[nbytes:]
        except ModelError as error:
            raise ExpertStoreError(str(error)) from error
