"""Chooses one model among the GGUF files of a repository or a folder."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ..core.errors import ModelError
from .split import part_names

PREFERRED = ("Q4_K_M", "Q8_0")

_COMPANION = re.compile(r"mmproj|(^|[-._])imatrix\.gguf$", re.IGNORECASE)
_PART_AND_SUFFIX = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d|B?F\d\d|(?:MX|NV)?FP\d)\w*", re.IGNORECASE)


def models_among(files: Iterable[str]) -> list[str]:
    """Each model once, by its first part."""
    return sorted(
        {
            part_names(name)[0]
            for name in files
            if name.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(name).name)
        }
    )


def tagged(models: list[str], tag: str) -> list[str]:
    """The models that carry the whole tag: Q4_K is not in Q4_K_M, nor F16 in BF16."""
    whole = re.compile(rf"(?<![^-._/]){re.escape(tag)}(?![^-./])", re.IGNORECASE)
    matches = [model for model in models if whole.search(model)]
    # Beside model-Q4_K_M there may be model-UD-Q4_K_M.
    return [model for model in matches if _label(model).lower() == tag.lower()] or matches


def choose(models: list[str], tag: str | None, where: str) -> str:
    if tag:
        matches = tagged(models, tag)
    else:
        matches = next(filter(None, (tagged(models, usual) for usual in PREFERRED)), models)
    if len(matches) == 1:
        return matches[0]
    offered = matches or models
    labels = [_label(model) for model in offered]
    if len(set(labels)) < len(labels):
        labels = [PurePosixPath(model).name for model in offered]
    cause = "has several models" if matches else f"has no {tag}"
    raise ModelError(f"{where} {cause}. Write {where}:TAG with one of: {', '.join(labels)}.")


def _label(model: str) -> str:
    found: list[str] = _QUANT.findall(_PART_AND_SUFFIX.sub("", model))
    return found[-1] if found else PurePosixPath(model).name
