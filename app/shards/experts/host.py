"""The `host` store: experts in RAM, packed so that the CPU can compute them where they lie."""

from __future__ import annotations

from collections.abc import Mapping

from ...core.experts import ExpertKey
from ...kernels.cpu import library
from ...kernels.cpu.weights import HostStack, load_bundle
from ...kernels.parameters import Stack
from ...stores.experts.model import ExpertModel
from ...stores.experts.reading import ReadingStore


class HostStore(ReadingStore):
    """Shards on the CPU use `stacks` as their own. Those on a GPU lease what they upload."""

    def __init__(self, model: ExpertModel, options: Mapping[str, str], tuned: bool = True) -> None:
        super().__init__(model, options)
        self.library = library.load() if tuned else None
        self.stacks: dict[int, HostStack] = {}
        for layer, weights in model.tensors.items():
            (loaded,) = load_bundle((Stack(*weights),), model.file, self.library).values()
            assert isinstance(loaded, HostStack)
            self.stacks[layer] = loaded

    def read(self, key: ExpertKey) -> memoryview:
        return self.stacks[key.layer].as_in_file(key.expert).data

    def close(self) -> None:
        super().close()
        self.stacks = {}
