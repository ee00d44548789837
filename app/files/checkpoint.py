"""The tensors of a safetensors checkpoint, in one file or several."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..core.errors import ModelError
from ..core.weights import Weight
from .config import read_json
from .part import Part

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_TYPES = ("F32", "F16", "BF16")


def tensor_files(folder: Path) -> list[str]:
    """By the index, if any: Mistral's repositories also hold a second copy in another layout."""
    if not (folder / INDEX).exists():
        return [SINGLE]
    places = read_json(folder / INDEX).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ModelError(f"{folder / INDEX} must name the files beside it. Download it again.")
    return sorted(set(names))


class Checkpoint:
    """Remembers which tensors a recipe took, so that none is dropped unnoticed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parts: list[Part] = []
        self._weights: dict[str, Weight] = {}
        with ExitStack() as on_failure:
            for index, name in enumerate(tensor_files(folder)):
                if not (folder / name).exists():
                    raise ModelError(f"{folder / name} is missing. Download the whole checkpoint.")
                self.parts.append(on_failure.enter_context(closing(Part(folder / name))))
                self._weights |= _read_weights(folder / name, index)
            on_failure.pop_all()
        self.untaken = set(self._weights)

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._weights.get(name)
        if weight is None:
            raise ModelError(f"{self.folder} lacks tensor {name}. Download the whole checkpoint.")
        if weight.type not in FLOAT_TYPES:
            raise ModelError(
                f"{self.folder} holds {name} as {weight.type}; only {', '.join(FLOAT_TYPES)} can "
                "be converted. Use the unquantized checkpoint."
            )
        if weight.shape != shape:
            raise ModelError(
                f"{self.folder} holds {name} in shape {weight.shape}, but its config.json implies "
                f"{shape}. Use the config.json that came with these tensors."
            )
        self.untaken.discard(name)
        return weight

    def read(self, weight: Weight) -> NDArray[np.float32]:
        """A weight, or a cut of one, widened to float32."""
        raw = np.empty(weight.nbytes, np.uint8)
        self.parts[weight.part].read_into(weight.offset, raw.data)
        return dequantize(raw, GGMLQuantizationType[weight.type]).reshape(weight.shape)

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _read_weights(path: Path, part: int) -> dict[str, Weight]:
    """The library checks the file; we read it, as it would map it and need torch for BF16."""
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        try:
            with safe_open(path, framework="numpy") as checked:
                names = checked.keys()
        except (SafetensorError, OSError) as error:
            raise ModelError(
                f"{path} is truncated or damaged ({error}). Download it again."
            ) from None
        entries = json.loads(file.read(int.from_bytes(start, "little")))
        data_start = file.tell()
    weights = {}
    for name in names:
        entry = entries[name]
        begin, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        weights[name] = Weight(name, entry["dtype"], shape, end - begin, part, data_start + begin)
    return weights
