"""How often each expert was used, kept from one run to the next. docs/experts.md has the format."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...model_io.atomic import drafting

log = logging.getLogger("layershift")

FORMAT = 1
MOST_REMEMBERED = 4096  # the hottest expert's count after loading: a long chat outweighs it


class _Version(msgspec.Struct):
    format: int


class _StoredHeat(_Version):
    model: str
    heat: list[list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]]


def load_heat(folder: Path, fingerprint: str, shape: tuple[int, ...]) -> NDArray[np.int64] | None:
    """The [layer, expert] counts of earlier runs, scaled down. None if there are none to use."""
    path = _path(folder, fingerprint)
    try:
        heat = _parse(path.read_bytes(), fingerprint, shape)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        log.warning("Ignoring %s (%s). The experts' heat starts from nothing.", path, error)
        return None
    if (most := int(heat.max(initial=0))) > MOST_REMEMBERED:
        heat = np.rint(heat * (MOST_REMEMBERED / most)).astype(np.int64)
    return heat


def save_heat(folder: Path, fingerprint: str, heat: NDArray[np.int64]) -> None:
    path = _path(folder, fingerprint)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with drafting(path, 0o600) as draft:  # the counts say something of what was asked
            draft.write_bytes(msgspec.json.encode(_StoredHeat(FORMAT, fingerprint, heat.tolist())))
    except OSError as error:
        log.warning(
            "The experts' heat is not saved to %s: %s. Check --cache-dir and its free space.",
            path,
            error.strerror or error,
        )


def _path(folder: Path, fingerprint: str) -> Path:
    return folder / f"{fingerprint}.heat.json"


def _parse(data: bytes, fingerprint: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
    if (version := msgspec.json.decode(data, type=_Version).format) != FORMAT:
        raise ValueError(f"it has format {version}, and this layershift reads {FORMAT}")
    record = msgspec.json.decode(data, type=_StoredHeat)
    if record.model != fingerprint or list(map(len, record.heat)) != [shape[1]] * shape[0]:
        raise ValueError("it is of another model")
    return np.array(record.heat, np.int64).reshape(shape)
