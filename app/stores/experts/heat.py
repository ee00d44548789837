"""Saves expert heat, each expert's use count, between runs. docs/moe-offload.md has the format."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...model_io.atomic import replacing

log = logging.getLogger("layershift")

_FORMAT = 1
MAX_LOADED_HEAT = 4096  # counts are scaled down to this, so that a long chat outweighs them


class _Version(msgspec.Struct):
    format: int


class _StoredHeat(_Version):
    model: str
    heat: list[list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]]


def load_heat(folder: Path, fingerprint: str, shape: tuple[int, ...]) -> NDArray[np.int64] | None:
    """Load the [layer, expert] counts of earlier runs, scaled down, or None if none are usable."""
    path = _path(folder, fingerprint)
    try:
        heat = _parse(path.read_bytes(), fingerprint, shape)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        log.warning("Ignoring %s (%s). The experts' heat starts from nothing.", path, error)
        return None
    if (hottest := int(heat.max(initial=0))) > MAX_LOADED_HEAT:
        heat = np.rint(heat * (MAX_LOADED_HEAT / hottest)).astype(np.int64)
    return heat


def save_heat(folder: Path, fingerprint: str, heat: NDArray[np.int64]) -> None:
    path = _path(folder, fingerprint)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path, 0o600) as temp:  # the counts hint at what users asked
            temp.write_bytes(msgspec.json.encode(_StoredHeat(_FORMAT, fingerprint, heat.tolist())))
    except OSError as error:
        log.warning(
            "The experts' heat is not saved to %s: %s. Check --cache-dir and its free space.",
            path,
            error.strerror or error,
        )


def _path(folder: Path, fingerprint: str) -> Path:
    return folder / f"{fingerprint}.heat.json"


def _parse(data: bytes, fingerprint: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
    if (version := msgspec.json.decode(data, type=_Version).format) != _FORMAT:
        raise ValueError(f"it has format {version}, and this layershift reads {_FORMAT}")
    stored = msgspec.json.decode(data, type=_StoredHeat)
    if stored.model != fingerprint or list(map(len, stored.heat)) != [shape[1]] * shape[0]:
        raise ValueError("it is of another model")
    return np.array(stored.heat, np.int64).reshape(shape)
