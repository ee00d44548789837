"""Reads a safetensors checkpoint: its tensors, in one file or several, and its JSON files."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...core.errors import ModelError
from ...core.weights import Weight
from ..gguf_reader import Part

_SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16")


class Checkpoint:
    """A checkpoint's open tensor files. It tracks which tensors a recipe has not used."""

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
        self.unused = set(self._weights)

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._weights.get(name)
        if weight is None:
            raise ModelError(f"{self.folder} lacks tensor {name}. Download the whole checkpoint.")
        if weight.type not in _FLOAT_TYPES:
            raise ModelError(
                f"{self.folder} holds {name} as {weight.type}; only {', '.join(_FLOAT_TYPES)} can "
                "be converted. Use the unquantized checkpoint."
            )
        if weight.shape != shape:
            raise ModelError(
                f"{self.folder} holds {name} in shape {weight.shape}, but its config.json implies "
                f"{shape}. Use the config.json that came with these tensors."
            )
        self.unused.discard(name)
        return weight

    def read(self, weight: Weight) -> NDArray[np.float32]:
        """Read a weight, or some of its rows, as float32."""
        raw = np.empty(weight.nbytes, np.uint8)
        self.parts[weight.part].read_into(weight.offset, raw.data)
        return dequantize(raw, GGMLQuantizationType[weight.type]).reshape(weight.shape)

    def close(self) -> None:
        for part in self.parts:
            part.close()


@dataclass(frozen=True)
class CheckpointConfig:
    """`config.json`, or a section of it. A null counts as absent, as it does in transformers."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> CheckpointConfig:
        return cls(folder / "config.json", read_json(folder / "config.json"))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**32:
            raise self._invalid(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self._invalid(key, "a positive number")
        return float(value)

    def section(self, key: str) -> CheckpointConfig:
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self._invalid(key, "an object")
        return CheckpointConfig(self.path, values)

    def require(self, key: str, *supported: object) -> None:
        """Refuse a setting that the GGUF could not express, rather than convert it wrongly."""
        if self.get(key) not in (None, *supported):
            choices = ", ".join(map(str, supported)) or "none"
            raise ModelError(
                f"{self.path} has {key} {self.get(key)!r:.60}, which cannot be converted "
                f"(supported: {choices}). Use a ready-made GGUF of this model."
            )

    def _invalid(self, key: str, wanted: str) -> ModelError:
        found = f"not {self.get(key)!r:.40}" if key in self.values else "and has none"
        return ModelError(f"{self.path} needs {wanted} for {key}, {found}. Correct the file.")


def tensor_files(folder: Path) -> list[str]:
    """Name the tensor files by the index, if any, since Mistral also ships a second layout."""
    if not (folder / INDEX).exists():
        return [_SINGLE_FILE]
    places = read_json(folder / INDEX).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ModelError(f"{folder / INDEX} must name the files beside it. Download it again.")
    return sorted(set(names))


def read_text(path: Path) -> str:
    """Read a text file, with any BOM dropped and CRLF read as LF."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. Download the whole checkpoint.") from None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"{path} cannot be read: {error}. Download it again.") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. Download it again.")
    return content


def _read_weights(path: Path, part: int) -> dict[str, Weight]:
    """Describe a file's tensors. `safetensors` only validates it: reading through that library
    would map the file, and need torch for BF16."""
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
